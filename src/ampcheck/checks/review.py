"""Runs every check on the evidence of one case."""

import traceback
from types import ModuleType

import numpy as np

from ampcheck.checks import (
    accumulation,
    autocast,
    checkpoint,
    completeness,
    contracts,
    dtypes,
    float64,
    gradients,
    initialisation,
    loader,
    loss,
    placements,
    randomness,
    reduction,
    replicas,
    scaling,
    tied,
    twins,
    updates,
)
from ampcheck.checks.evidence import Evidence, Measure, Results
from ampcheck.verdict import Finding, Verdict

# From causes to their effects, so that the first finding is the best lead.
CHECKS = (
    *(placements, initialisation, loader, autocast, randomness, dtypes, scaling, accumulation),
    *(reduction, updates, replicas, tied, checkpoint, twins, gradients, loss, float64),
    *(contracts, completeness),
)


def review(evidence: Evidence, verdict: Verdict) -> None:
    """Add the findings, measures, notes and curves to `verdict`."""
    with np.errstate(all="ignore"):  # NaN and infinity are findings, not warnings
        results = [result for module in CHECKS for result in _results(module, evidence)]
    for result in results:
        if isinstance(result, Finding):
            verdict.findings.append(result)
        elif isinstance(result, Measure):
            verdict.errors[result.name] = max(result.error, verdict.errors.get(result.name, 0.0))
            if result.usage is not None:
                verdict.usage[result.name] = max(result.usage, verdict.usage.get(result.name, 0.0))
            if result.name == "gradient":
                verdict.layer_errors = dict(result.by_parameter)
        else:
            verdict.notes.append(result)
    verdict.losses, verdict.baseline_losses = evidence.trace.losses, evidence.baseline.losses
    rtol, atol = evidence.bounds["loss_rtol"], evidence.bounds["loss_atol"]
    verdict.loss_band = loss.loss_band(verdict.baseline_losses, rtol, atol).tolist()
    if evidence.case.dtype == "fp16":
        verdict.loss_scales = evidence.trace.ranks[-1].scales


def _results(module: ModuleType, evidence: Evidence) -> Results:
    """A fault can leave tensors out or misshapen. The other checks then still get to say why."""
    try:
        yield from module.check(evidence)
    except (ValueError, LookupError):
        name = module.__name__.rpartition(".")[2]
        message = f"the {name} check cannot read what the ranks recorded\n{traceback.format_exc()}"
        yield evidence.finding("run/malformed", message)
