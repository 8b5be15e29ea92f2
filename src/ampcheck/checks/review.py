"""Runs every check on the evidence of one run."""

import importlib
import pkgutil
import traceback
from collections.abc import Mapping, Sequence

import numpy as np

from ampcheck import checks
from ampcheck.checks import digests, headroom, loss
from ampcheck.checks.evidence import Evidence, Measure, Result, Results, SampleRequest, Unchecked
from ampcheck.checks.needs import FLOOR, Check
from ampcheck.checks.verdict import Finding, Verdict


def _all_checks() -> list[Check]:
    """Collect each module's checks, which are its attributes or the values of its `CHECKS`."""
    found = []
    for module in pkgutil.iter_modules(checks.__path__):
        members = vars(importlib.import_module(f"{checks.__name__}.{module.name}"))
        candidates = {**members, **members.get("CHECKS", {})}.values()
        found += [member for member in candidates if isinstance(member, Check)]
    return sorted(found, key=lambda check: check.stage)


CHECKS = _all_checks()


def sample_requests(evidence: Evidence) -> dict[str, list[int]]:
    """Return the checks' requests for more noise samples, by kind, with the steps they concern."""
    found: dict[str, list[int]] = {}
    with_floors = [check for check in CHECKS if FLOOR in check.needs]
    with np.errstate(all="ignore"):
        for result in (result for check in with_floors for result in _results(check, evidence)):
            if isinstance(result, SampleRequest):
                found[result.kind] = list(
                    dict.fromkeys([*found.get(result.kind, []), *result.steps])
                )
    return found


def review(evidence: Evidence, verdict: Verdict, waived: Mapping[str, str] | None = None) -> bool:
    """Add findings, measures, notes and curves to `verdict`, and return whether they are final.

    They are not if a check requests more noise samples.
    `waived` gives the reason for each check that is to be left out.
    """
    verdict.not_checked |= waived or {}
    chosen = [check for check in CHECKS if check.name not in (waived or ())]
    is_final = run_checks(chosen, evidence, verdict)
    verdict.losses, verdict.digests = evidence.trace.losses, digests.of(evidence.trace)
    if evidence.baseline:
        verdict.baseline_losses = evidence.baseline.losses
        with np.errstate(all="ignore"):
            verdict.loss_band = loss.band_and_floor(evidence, verdict.baseline_losses)[0].tolist()
    if evidence.run.dtype == "fp16":
        verdict.loss_scales = evidence.trace.ranks[-1].scales
        headroom.add_peaks(evidence.trace, verdict)
    return is_final


def run_checks(chosen: Sequence[Check], evidence: Evidence, verdict: Verdict) -> bool:
    """Add these checks' results to `verdict`, and return whether they are final."""
    results: list[Result] = []
    for check in chosen:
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
    return not any(isinstance(result, SampleRequest) for result in results)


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
    """Run a check. A missing or misshapen tensor becomes a finding, so the others still run."""
    try:
        yield from check(evidence)
    except (ValueError, LookupError):
        message = f"the {check.name} check cannot read what the ranks recorded"
        yield evidence.finding(
            "run/malformed", f"{message}\n{traceback.format_exc()}", facts={"check": check.name}
        )
