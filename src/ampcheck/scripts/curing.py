"""Searches for the smallest change of AMP under which a script passes every check."""

from ampcheck.checks.verdict import Cure
from ampcheck.scripts import candidates
from ampcheck.scripts.changes import Change
from ampcheck.scripts.trials import STATIC_ADVICE, Rejected, Trial, Trials

RUNS_OF_A_PROOF = 2
"""The fewest: the changed script and its fp32 reference."""
_LEAST_HALF_WORK = 0.1
"""A cure keeps this share of the script's half-precision work. With less, AMP is as good as off."""
_UNPROVED_IN_FP16 = {"scaling/too-few-steps", "gradients/no-proof", "gradients/mismatch"}
"""An overflow or an underflow can be the reason why these are inconclusive."""
_PRECISION_MISTAKES = ("loop/no-scaler", "loop/two-dtypes")


def why_incurable(failed: Trial) -> str:
    """Return why no change of precision can make the script pass, or ""."""
    if failed.culprit and not failed.culprit.is_amp:
        return "it fails in fp32 too, so AMP is not the cause"
    if any(code.startswith("loop/") and code not in _PRECISION_MISTAKES for code in failed.codes):
        return "the mistake is in the training loop. Fix it as the finding says"
    if all("static" in verdict.features for verdict in failed.failures):
        return STATIC_ADVICE
    if not failed.report.dtype:
        return "the script never turned AMP on. `ampcheck check --try` runs it under AMP"
    may_be_range = failed.report.dtype == "float16" and _UNPROVED_IN_FP16 & set(failed.codes)
    if not (failed.has_failed or failed.lacks_master_weights or may_be_range):
        return "no check failed, and some could not run, so a cure could not be proved either"
    return ""


def search(trials: Trials, failed: Trial, most_runs: int) -> Cure:
    """Try the candidates in turn. Build on one that moves the failure elsewhere."""
    queue = candidates.first(failed)
    rejected: dict[str, str] = {}
    digests, seen = {failed.digest}, {_failure(failed, Change())}
    notify, trials.most_runs = trials.check.launcher.notify, most_runs

    def screen(trial: Trial) -> None:
        if name := trial.report.unsettable:
            raise Rejected(f"paddle.Model has no way to set {name}")
        if (share := trial.report.half_share()) <= _LEAST_HALF_WORK * failed.report.half_share():
            raise Rejected(f"only {share:.1%} of the matmul and convolution work stays in half")
        if trial.digest and trial.digest in digests:
            raise Rejected("it computes the same numbers as a run that failed")

    while queue and trials.runs + RUNS_OF_A_PROOF <= most_runs:
        change = queue.pop(0)
        notify(f"trying {change} ({trials.runs} of at most {most_runs} runs are done)")
        try:
            trial = trials.run(f"candidate{len(rejected) + 1}", change, screen)
        except Rejected as reason:
            rejected[str(change)] = str(reason)
        else:
            if not trial.failures:
                edits = (f"# {place}:\n{code}" for place, code in trial.report.edits.items())
                share = trial.report.half_share()
                return Cure(str(change), "\n\n".join(edits), share, rejected, trials.runs)
            rejected[str(change)] = str(trial.failures[0].findings[0]).partition("\n")[0]
            digests.add(trial.digest)
            failure = _failure(trial, change)
            if failure not in seen and _shows_a_cause(failed) and _shows_a_cause(trial):
                seen.add(failure)
                queue[:0] = candidates.treating(trial, change)[:2]
        notify(f"no cure: {rejected[str(change)]}")
        queue = [other for other in dict.fromkeys(queue) if str(other) not in rejected]
    untried = {str(change): f"not tried within the limit of {most_runs} runs" for change in queue}
    return Cure("", rejected=rejected | untried, runs=trials.runs)


def _failure(trial: Trial, change: Change) -> tuple[object, ...]:
    """Identify a failure by its layer and its precision.

    A second op that fails in the same layer is not new: keeping that layer in fp32 comes next.
    """
    culprit = trial.culprit
    place = culprit and (culprit.layer, culprit.layer_class, culprit.direction)
    return place, change.level, change.dtype, change.loss_scale


def _shows_a_cause(trial: Trial) -> bool:
    return trial.culprit.is_amp if trial.culprit else "scaling/too-few-steps" in trial.codes
