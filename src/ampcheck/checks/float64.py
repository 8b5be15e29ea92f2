"""Measures fp32's own error in cases that have a float64 reference."""

import numpy as np

from ampcheck.checks.evidence import Evidence, Measure, Results, given
from ampcheck.checks.gradients import ExpectedGradients
from ampcheck.checks.needs import BASELINE, REPLAY, declare, feature, twin
from ampcheck.checks.reduction import as_received


@declare("float64", feature("ref64"), BASELINE, REPLAY, twin("fp32 baseline"), twin("fp32 replay"))
def check(evidence: Evidence) -> Results:
    exact = np.array(given(evidence.baseline).losses)
    loss = float(np.max(abs(evidence.twins["fp32 baseline"].losses - exact) / (1 + abs(exact))))
    exact_gradients = ExpectedGradients(as_received(given(evidence.replay), evidence.trace))
    errors = exact_gradients.errors(as_received(evidence.twins["fp32 replay"], evidence.trace))
    gradient = max((float(values.max()) for _, values in errors.values()), default=0.0)
    yield Measure("fp32_loss", loss, None)
    yield Measure("fp32_gradient", gradient, None)
    yield (
        f"Judged against float64. fp32's own error is {loss:.2g} in the loss and "
        f"{gradient:.2g} in the gradients."
    )
