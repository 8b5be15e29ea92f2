"""Searches for the smallest change of AMP under which a script passes every check."""

from dataclasses import replace

from ampcheck.checks.verdict import Culprit, Cure
from ampcheck.scripts import candidates
from ampcheck.scripts.changes import Change
from ampcheck.scripts.trials import Rejected, Trial, Trials

RUNS_OF_A_PROOF = 3
"""The changed script, its fp32 reference and its noisy one."""
_MOST_FURTHER_CULPRITS = 4
_PRECISION_MISTAKES = ("loop/no-scaler", "loop/two-dtypes")


def why_incurable(failed: Trial) -> str:
    """Return why no change of precision can make the script pass, or ""."""
    if failed.culprit and not failed.culprit.is_amp:
        return "it fails in fp32 too, so AMP is not the cause"
    if any(code.startswith("loop/") and code not in _PRECISION_MISTAKES for code in failed.codes):
        return "the mistake is in the training loop. Fix it as the finding says"
    if not failed.report.dtype:
        return "the script never turned AMP on. `ampcheck check --try` runs it under AMP"
    if not (
        failed.has_failed or failed.lacks_master_weights or "scaling/too-few-steps" in failed.codes
    ):
        return "no check failed, and some could not run, so a cure could not be proved either"
    return ""


def search(trials: Trials, failed: Trial, most_runs: int) -> Cure:
    """Try the candidates in turn. One that moves the failure elsewhere is built upon."""
    queue = candidates.first(failed)
    rejected: dict[str, str] = {}
    digests, places = {failed.digest}, {_place_of(failed.culprit)}
    notify, trials.most_runs = trials.check.launcher.notify, most_runs

    def screen(trial: Trial) -> None:
        if not trial.report.half_work:
            raise Rejected("it leaves no matmul or convolution in half precision")
        if trial.digest and trial.digest in digests:
            raise Rejected("it computes the same numbers as a run that failed")

    while queue and trials.runs + RUNS_OF_A_PROOF <= most_runs:
        change = queue.pop(0)
        notify(f"trying {change} ({trials.runs} of at most {most_runs} runs are done)")
        may_grow = _is_local(change) and len(places) <= _MOST_FURTHER_CULPRITS
        try:
            trial = trials.run(f"candidate{len(rejected) + 1}", change, may_grow, screen)
        except Rejected as reason:
            rejected[str(change)] = str(reason)
        else:
            if not trial.failures:
                edits = (f"# {place}:\n{code}" for place, code in trial.report.edits.items())
                share = trial.report.half_share()
                return Cure(str(change), "\n\n".join(edits), share, rejected, trials.runs)
            rejected[str(change)] = str(trial.failures[0].findings[0]).partition("\n")[0]
            digests.add(trial.digest)
            if (culprit := trial.culprit) and culprit.is_amp and _place_of(culprit) not in places:
                places.add(_place_of(culprit))
                queue[:0] = _further(change, culprit, failed)
        notify(f"no cure: {rejected[str(change)]}")
        queue = [other for other in dict.fromkeys(queue) if str(other) not in rejected]
    untried = {str(change): f"not tried within the limit of {most_runs} runs" for change in queue}
    return Cure("", rejected=rejected | untried, runs=trials.runs)


def _further(change: Change, culprit: Culprit, failed: Trial) -> list[Change]:
    """Return the candidates that also treat the next culprit.

    Within one layer, keeping that layer in fp32 is simpler than listing a second op.
    """
    if failed.culprit and culprit.layer and culprit.layer == failed.culprit.layer:
        return []
    if culprit.direction != "forward" and failed.report.level == "O2":
        return [replace(change, master_grad=True), *candidates.near(culprit, change, failed.report)]
    return candidates.near(culprit, change, failed.report)[:2]


def _is_local(change: Change) -> bool:
    return bool(change.black_list or change.fp32_layers)


def _place_of(culprit: Culprit | None) -> tuple[str, ...]:
    return (culprit.layer, culprit.op, culprit.direction) if culprit else ()
