"""Checks an unchanged script in other precisions than its own, for `check --try`."""

import re
from collections.abc import Iterator

from ampcheck.cases.axes import PADDLE_DTYPES
from ampcheck.checks import headroom
from ampcheck.checks.outcome import conclude
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.errors import UsageError
from ampcheck.scripts.changes import Change
from ampcheck.scripts.trials import STATIC_ADVICE, Trial, Trials

Row = tuple[str, ...]

_HEADINGS = ("precision", "verdict", "gradient error", "loss error", "in half", "nearest overflow")
_SCALER_MISTAKES = ("no-scaler", "scaler-not-distributed", "still-scaled", "loss-not-scaled")


def parse(text: str) -> dict[str, Change]:
    """Return the change for each precision in a list such as "bf16-O2,fp16-O1"."""
    changes = {}
    for word in text.split(","):
        if not (match := re.fullmatch("(fp16|bf16)-o([12])", word.strip().lower())):
            raise UsageError(
                f"--try has {word!r}. Give some of fp16-O1, fp16-O2, bf16-O1 and bf16-O2, "
                "separated by commas."
            )
        dtype, level = match[1], f"O{match[2]}"
        change = Change(dtype=PADDLE_DTYPES[dtype], level=level, completes_amp=True)
        changes[f"{dtype}-{level}"] = change
    return changes


def tried(trials: Trials, precision: str, change: Change) -> Iterator[tuple[Verdict, Row]]:
    """Yield the verdict on each of the script's trainings, with its row of the table."""
    trials.check.launcher.notify(f"trying {precision}")
    trial = trials.run(precision, change)
    for number, verdict in enumerate(trial.verdicts, 1):
        if reason := _why_not_tried(trial, verdict, precision):
            verdict.findings = [Finding("run", "no-evidence", reason, inconclusive=True)]
            verdict.culprit, verdict.errors = None, {}
            conclude(verdict)
        verdict.case += f"@{precision}"
        name = precision + f" #{number}" * (len(trial.verdicts) > 1)
        errors = (verdict.errors.get(name) for name in ("gradient", "forward_loss"))
        shown = ("-" if error is None else f"{error:.2g}" for error in errors)
        share = f"{trial.report.half_share():.0%}"
        yield verdict, (name, verdict.verdict, *shown, share, _nearest_overflow(verdict))


def _why_not_tried(trial: Trial, verdict: Verdict, precision: str) -> str:
    """Return why the verdict says nothing about the script in this precision, or ""."""
    if not verdict.precision.startswith(precision):
        if "static" in verdict.features:
            return STATIC_ADVICE
        if verdict not in trial.failures:
            return (
                f"the script trained in {verdict.precision}, not in {precision}. Remove its own "
                "casts of the weights"
            )
    if (method := trial.report.bypassed) and verdict not in trial.failures:
        return (
            f"the script calls {method} itself, so only the layers inside it ran under auto_cast, "
            "and not its own code. Call the network as network(x), or put auto_cast around the call"
        )
    if not trial.report.loss_scale and any(f.kind in _SCALER_MISTAKES for f in verdict.findings):
        return (
            "fp16 needs a scaler, and ampcheck cannot add one to this loop. Give the script a "
            "GradScaler with enable=False, which --try turns on"
        )
    return ""


def table(rows: list[Row]) -> str:
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (_HEADINGS, *rows))
    return "\n".join(lines)


def _nearest_overflow(verdict: Verdict) -> str:
    if (culprit := verdict.culprit) and culprit.kind == "overflow":
        place = culprit.layer or culprit.layer_class or culprit.line
        return f"{culprit.op} in {place} overflows: {culprit.fp32_value:,.5g}"
    if verdict.precision.startswith("bf16"):
        return "bf16 has fp32's range"
    if not verdict.peaks or not (peak := verdict.peaks[0]).value:
        return "-"
    return f"{headroom.name_of(peak)}: {peak.value:.3g}, {headroom.room(peak)}"
