"""Reviews one training of a script, with the suite's checks and those for a script's loop."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ampcheck.cases.description import ScriptRun
from ampcheck.checks import updates
from ampcheck.checks.evidence import Evidence
from ampcheck.checks.review import review, run_checks
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.launch import RankFailure
from ampcheck.record.sampling import largest_role
from ampcheck.record.trace import Trace
from ampcheck.running.judging import crash_finding
from ampcheck.scripts import consequences, mistakes, scope, weights
from ampcheck.scripts.observed import Observed
from ampcheck.scripts.orders import UPDATE_STEPS

LoopCheck = Callable[[Observed], mistakes.Findings]

OUR_BUG = "That is a bug in ampcheck, not in the script: please report it with the traceback"
_OUR_FRAMES = re.compile(
    r'^  File "(<frozen runpy>|.*/ampcheck/(scripts|record|launch)/\w+\.py)".*\n(    .*\n)*', re.M
)
_UPDATE_CHECKS = (updates.check_stored, updates.check)


class TrainingReview:
    def __init__(self, observed: Observed, is_fp32_helper: bool) -> None:
        self._observed = observed
        self._inapplicable = scope.inapplicable(observed, is_fp32_helper)
        self._waived = scope.unobservable(observed) | self._inapplicable
        checks = _loop_checks(observed)
        self._loop_checks = [name for name in checks if name not in self._inapplicable]
        with np.errstate(all="ignore"):
            self._mistakes = [
                finding for name in self._loop_checks for finding in checks[name](observed)
            ]

    @property
    def run(self) -> ScriptRun:
        """Return the observed run, marked as sequence-parallel if the findings show that."""
        # Nothing else leaves a gradient partial over the tensor-parallel axis.
        is_scattered = any(finding.facts.get("axis") == "tp" for finding in self._mistakes)
        return replace(self._observed.run, sp=is_scattered)

    def why_no_references(self) -> str:
        """Return why the script is not rerun for this training, or ""."""
        if reason := self._waived.get("gradients"):
            return reason
        if self._observed.failure:
            return "the script is compared with fp32 only once it no longer fails"
        faults = (*self._mistakes, *mistakes.check_losses(self._observed))
        if any(finding.check != "placements" for finding in faults):
            return "the script is compared with fp32 only once the faults above are fixed"
        if self._observed.notes.began_late:
            return (
                "the forward pass calls no nn.Layer, so a rerun cannot be given the same weights. "
                "Call the network as network(x), not as network.forward(x)"
            )
        if not self._observed.compared_steps:
            return "the disk cannot hold the weights. Give --results a larger disk"
        return ""

    def __call__(self, evidence: Evidence, verdict: Verdict) -> bool:
        """Add all results to `verdict`, and return whether the checks need no more references."""
        observed, run = self._observed, self._observed.run
        verdict.layout, verdict.precision = run.layout, run.precision
        verdict.features = run.feature_words
        verdict.findings += self._mistakes
        # A loop check takes the place of the suite's check of the same name.
        elsewhere = dict.fromkeys([*self._loop_checks, *(c.name for c in _UPDATE_CHECKS)], "")
        is_clear = review(evidence, verdict, waived=self._waived | elsewhere)
        self._check_updates(evidence, verdict)
        if evidence.replay:
            with np.errstate(all="ignore"):
                verdict.findings += mistakes.check_amp_stays_on(observed, evidence.replay)
        _check_losses(observed, verdict)
        self._list_checks(verdict)
        verdict.findings = [
            own_crash(found.message) if found.kind == "malformed" else _with_line(found, observed)
            for found in verdict.findings
        ]
        _add_failure(observed, verdict)
        scope.add_gaps(verdict, self._inapplicable)
        if evidence.replay:
            scope.add_coverage(verdict, observed)
        verdict.findings = consequences.marked(verdict.findings, self._mistakes)
        # These two mistakes harm no gradient and no update, so they cause no other finding.
        verdict.checks_run += ["rows", *["moving averages"] * (not run.has("static"))]
        verdict.findings += [*mistakes.check_rows(observed), *mistakes.check_averages(observed)]
        verdict.findings.sort(key=lambda finding: finding.inconclusive)
        return is_clear

    def _check_updates(self, evidence: Evidence, verdict: Verdict) -> None:
        """Check the first steps, up to the one at which the script changes the weights itself."""
        moved = self._observed.first_step(lambda facts: facts.moved_weights)
        stop = min([UPDATE_STEPS, *(step for step, _, _ in moved)])
        evidence = replace(evidence, trace=_first_updates(evidence.trace, stop))
        for check in _UPDATE_CHECKS:
            if reason := self._waived.get(check.name):
                verdict.not_checked[check.name] = reason
            else:
                run_checks([check], evidence, verdict)

    def _list_checks(self, verdict: Verdict) -> None:
        verdict.checks_run = [*self._loop_checks, *verdict.checks_run]
        if self._observed.notes.planted_overflow and scope.PLANTED not in self._waived:
            verdict.checks_run.append(scope.PLANTED)
        verdict.not_checked = {
            name: reason
            for name, reason in verdict.not_checked.items()
            if name not in verdict.checks_run or reason
            if not reason.startswith("only for")
        }


def script_crash(failure: RankFailure) -> Finding:
    """Return the finding for a script's crash, without ampcheck's frames in its traceback."""
    return replace(crash_finding(failure), message=_OUR_FRAMES.sub("", str(failure)))


def own_crash(details: str) -> Finding:
    message = f"ampcheck's own code crashed. {OUR_BUG}.\n{details.rstrip()}"
    return Finding("run", "internal-error", message, inconclusive=True)


def _loop_checks(observed: Observed) -> dict[str, LoopCheck]:
    """Return the checks that only scripts get, ordered from causes to effects."""
    checks: dict[str, LoopCheck] = {"AMP is on": mistakes.check_amp}
    if observed.run.has("static"):
        checks["weights"] = weights.check_static
    else:
        checks["use of the scaler"] = mistakes.check_scaler
        checks["clearing"] = mistakes.check_gradients
        checks["parameters"] = mistakes.check_parameters
        checks["master weights"] = weights.check_master_weights
        checks["placements"] = weights.check_placements
    if len(observed.steps) > 1 and not observed.notes.unfollowed:
        checks["synchronisation"] = weights.check_synchronisation
    return checks


def _first_updates(trace: Trace, stop: int) -> Trace:
    """Return the trace with only the updates before step `stop`."""
    ends = {"gradient": stop, "weight": UPDATE_STEPS + 1}
    for rank in range(len(trace.ranks)):
        for role in ("gradient", *trace.state_roles):
            ends[largest_role(rank, "old", role)] = stop
            ends[largest_role(rank, "new", role)] = stop + 1
    shortened = {
        role: {
            name: series.at([step for step in series.steps if step < end])
            for name, series in trace.role(role).items()
        }
        for role, end in ends.items()
    }
    return replace(trace, tensors=trace.tensors | shortened)


def _check_losses(observed: Observed, verdict: Verdict) -> None:
    """List a loss that is not finite after the faults of earlier steps, which may be its cause."""
    if scope.has_losses(observed):
        verdict.checks_run.append("finite losses")
    else:
        verdict.losses = []
    for finding in mistakes.check_losses(observed):
        earlier = [
            other
            for other in verdict.findings
            if not other.inconclusive and (other.step or 0) < (finding.step or 0)
        ]
        later = [other for other in verdict.findings if other not in earlier]
        verdict.findings = [*earlier, finding, *later]


def _add_failure(observed: Observed, verdict: Verdict) -> None:
    """Report the script's crash, as part of the finding on a non-finite loss if there is one."""
    if not (failure := observed.failure):
        return
    for index, finding in enumerate(verdict.findings):
        if finding.code == "loss/not-finite":
            message = f"{finding.message}\nThe script then stopped: {failure.summary}"
            verdict.findings[index] = replace(finding, message=message)
            return
    verdict.findings.append(script_crash(failure))
    verdict.findings.sort(key=lambda finding: finding.inconclusive)


def _with_line(finding: Finding, observed: Observed) -> Finding:
    """Add the line of the backward pass or of the step at which the finding arose."""
    if "line" in finding.facts or finding.step is None:
        return finding
    steps = observed.steps[finding.ranks[0] if finding.ranks else 0]
    facts = steps[min(finding.step, len(steps) - 1)]
    is_early = finding.check in ("gradients", "accumulation", "loss") and facts.backward_line
    line = facts.backward_line if is_early else facts.line
    first, *rest = finding.message.split("\n")
    message = "\n".join([first + f" ({line})" * bool(line), *rest])
    return replace(finding, message=message, facts={**finding.facts, "line": line})
