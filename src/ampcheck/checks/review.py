"""Runs every check on the evidence of one case."""

import traceback
from collections.abc import Mapping, Sequence

import numpy as np

from ampcheck.checks import (
    accumulation,
    autocast,
    buffers,
    checkpoint,
    contracts,
    digests,
    dtypes,
    features,
    float64,
    gradients,
    headroom,
    initialisation,
    loader,
    loss,
    memory,
    placements,
    randomness,
    reduction,
    replicas,
    scaling,
    settings,
    systematic,
    tied,
    twins,
    updates,
)
from ampcheck.checks.evidence import Doubt, Evidence, Measure, Result, Results, Unchecked
from ampcheck.checks.needs import Check
from ampcheck.checks.verdict import Finding, Verdict

# From causes to their effects, so that the first finding is the best lead.
CHECKS = (
    *(placements.check_plan, placements.check, placements.check_initial_weights),
    *(initialisation.check, loader.check, autocast.check, randomness.check),
    *(dtypes.check_stored, dtypes.check_computed, dtypes.check_reduced_in_fp32),
    *(settings.check_scaler, settings.check_optimizer),
    *(scaling.check, scaling.check_schedule, scaling.check_underflow),
    *(accumulation.check_cleared, accumulation.check, reduction.check),
    *(updates.check_stored, updates.check, replicas.check, tied.check, checkpoint.check),
    *(features.check, *twins.CHECKS.values(), memory.check_sharding, memory.check_recompute),
    *(buffers.check, gradients.check, systematic.check, loss.check_forward, loss.check),
    *(loss.check_learning, float64.check, headroom.check, contracts.check),
)
_WITH_FLOORS = (
    *(buffers.check, gradients.check, systematic.check, loss.check_forward, loss.check),
    twins.CHECKS["fusion"],
)


def doubts(evidence: Evidence) -> dict[str, list[int]]:
    """By kind, what the checks would like measured better, with the steps in question."""
    found: dict[str, list[int]] = {}
    with np.errstate(all="ignore"):
        for result in (result for check in _WITH_FLOORS for result in _results(check, evidence)):
            if isinstance(result, Doubt):
                found[result.kind] = list(
                    dict.fromkeys([*found.get(result.kind, []), *result.steps])
                )
    return found


def review(evidence: Evidence, verdict: Verdict, waived: Mapping[str, str] | None = None) -> bool:
    """Add findings, measures, notes and curves to `verdict`, and say whether no check has doubts.

    `waived` gives the reason for each check that is to be left out.
    """
    verdict.not_checked |= waived or {}
    is_settled = run_checks([c for c in CHECKS if c.name not in (waived or ())], evidence, verdict)
    verdict.results = contracts.results(evidence.trace)
    experiments = (name.partition("|")[0] for name in verdict.results)
    verdict.checks_run += [f"contracts/{name}" for name in dict.fromkeys(experiments)]
    verdict.losses, verdict.digests = evidence.trace.losses, digests.of(evidence.trace)
    if evidence.baseline:
        verdict.baseline_losses = evidence.baseline.losses
        with np.errstate(all="ignore"):
            verdict.loss_band = loss.band_and_floor(evidence, verdict.baseline_losses)[0].tolist()
    if evidence.run.dtype == "fp16":
        verdict.loss_scales = evidence.trace.ranks[-1].scales
    return is_settled


def run_checks(checks: Sequence[Check], evidence: Evidence, verdict: Verdict) -> bool:
    """Add these checks' results to `verdict`, and return whether none of them has doubts."""
    results: list[Result] = []
    for check in checks:
        if reason := check.out_of_scope(evidence) or check.why_absent(evidence):
            verdict.not_checked[check.name] = reason
        else:
            verdict.checks_run.append(check.name)
        with np.errstate(all="ignore"):  # NaN and infinity are findings, not warnings
            results += _results(check, evidence)
    for result in results:
        if isinstance(result, Finding):
            verdict.findings.append(result)
        elif isinstance(result, Measure):
            _add_measure(result, verdict)
        elif isinstance(result, Unchecked):
            verdict.not_checked[result.name] = result.reason
        elif isinstance(result, str):
            verdict.notes.append(result)
    # Missing evidence sorts last, as it is usually a consequence.
    verdict.findings.sort(key=lambda finding: (finding.inconclusive, finding.kind == "no-evidence"))
    return not any(isinstance(result, Doubt) for result in results)


def _add_measure(measure: Measure, verdict: Verdict) -> None:
    name = measure.name
    verdict.errors[name] = max(measure.error, verdict.errors.get(name, 0.0))
    if measure.usage is not None and measure.usage >= verdict.usage.get(name, 0.0):
        verdict.usage[name] = measure.usage
        for figures, figure in (verdict.bounds, measure.bound), (verdict.floors, measure.floor):
            if figure is not None:
                figures[name] = figure
    if name == "gradient":
        verdict.layer_errors = dict(measure.by_parameter)


def _results(check: Check, evidence: Evidence) -> Results:
    """A fault can leave tensors out or misshapen. The other checks then still get to say why."""
    try:
        yield from check(evidence)
    except (ValueError, LookupError):
        message = f"the {check.name} check cannot read what the ranks recorded"
        yield evidence.finding(
            "run/malformed", f"{message}\n{traceback.format_exc()}", facts={"check": check.name}
        )
