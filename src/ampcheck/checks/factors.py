"""Says how a wrong tensor relates to the right one, which tells one bug's value from another's."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ampcheck.checks.evidence import Errors, Results
from ampcheck.checks.verdict import Finding
from ampcheck.record.series import Floats


def with_factor(
    results: Results, errors: Errors, compared: Mapping[str, tuple[Floats, Floats]]
) -> Results:
    """Add two facts to each finding: the tensor is "factor" times the right one, plus a "rest".

    `compared` has each parameter's actual and right values, with the same rows as `errors`. The
    rest is a share of the actual tensor's norm.
    """
    for result in results:
        if isinstance(result, Finding) and (name := result.parameter or "") in compared:
            row = list(errors[name][0]).index(result.step or 0)
            got, wanted = (rows[row].ravel().astype(float) for rows in compared[name])
            factor = got @ wanted / (wanted @ wanted or 1.0)
            rest = np.linalg.norm(got - factor * wanted) / (np.linalg.norm(got) or 1.0)
            facts = {**result.facts, "factor": float(factor), "rest": float(rest)}
            yield replace(result, facts=facts)
        else:
            yield result
