"""Text for the terminal. What this module adds is ASCII, so any terminal or CI log shows it."""

import math
from collections.abc import Sequence

from ampcheck.checks.verdict import Verdict
from ampcheck.report import digest
from ampcheck.report.results import Run

_HEIGHT = 10
_WIDTH = 60
_CLOSEST_SHOWN = 5
_FURTHER_FINDINGS_SHOWN = 17


def plot_curves(
    losses: Sequence[float],
    baseline: Sequence[float],
    *,
    labels: tuple[str, str] = ("this case", "fp32 baseline"),
    steps: Sequence[int] | None = None,
) -> str:
    """Draw both curves in one small plot. Steps count from 0 unless `steps` numbers them."""
    length = max(len(losses), len(baseline))
    if not length:
        return "(no losses to plot)"
    finite = [value for value in (*losses, *baseline) if math.isfinite(value)]
    low, high = min(finite, default=0.0), max(finite, default=0.0)
    height = _HEIGHT if high > low else 1
    width = min(_WIDTH, 3 * length - 2)

    def cells(curve: Sequence[float]) -> set[tuple[int, int]]:
        """Return each value's row and column. Row -1, above the plot, takes NaN and infinity."""
        span = (high / 2 - low / 2) or 1.0  # halved, as the full difference can overflow
        return {
            (
                round((high / 2 - value / 2) / span * (height - 1)) if math.isfinite(value) else -1,
                round(index * (width - 1) / max(length - 1, 1)),
            )
            for index, value in enumerate(curve)
        }

    ours, theirs = cells(losses), cells(baseline)
    marks = {**dict.fromkeys(theirs, "."), **dict.fromkeys(ours, "x")}
    marks.update(dict.fromkeys(ours & theirs, "o"))
    row_labels = {-1: "nan/inf", height - 1: f"{low:.5g}", 0: f"{high:.5g}"}
    top = min(row for row, _ in marks)
    lines = [
        f"{row_labels.get(row, ''):>11} |" + "".join(marks.get((row, x), " ") for x in range(width))
        for row in range(top, height if finite else 0)
    ]
    first, last = map(str, (steps[0], steps[-1]) if steps else (0, length - 1))
    lines.append(f"{'':>11} +{'-' * width}")
    last = last.rjust(width - len(first) - 1) if length > 1 else ""
    lines.append(f"{'step':>11}  {first} {last}")
    lines.append(f"{'':>11}  x {labels[0]}   . {labels[1]}   o both")
    return "\n".join(line.rstrip() for line in lines)


def describe_failure(verdict: Verdict) -> str:
    """Describe a failed case: the first findings, their place, the command, and then the rest."""
    leading = digest.leading_findings(verdict)
    others = digest.ordered_findings(verdict)[len(leading) :]
    diagnosis, remarks = digest.diagnosis_and_remarks(verdict)
    first = [f"{verdict.case}: {verdict.verdict}", *(f"  {found}" for found in leading), *diagnosis]
    if verdict.cure and verdict.cure.change:
        first += [f"Cure: {verdict.cure.change}. Paste these lines:", verdict.cure.lines]
    if verdict.command:
        first.append(f"Repeat this case:  {verdict.command}")
    if verdict.log_dir:
        first.append(f"Logs of the ranks: {verdict.log_dir}")
    rest = ["Further findings:"] if others else []
    rest += [f"  {finding}" for finding in others[:_FURTHER_FINDINGS_SHOWN]]
    if (hidden := len(others) - _FURTHER_FINDINGS_SHOWN) > 0:
        rest.append(f"  and {hidden} more findings, which results.json holds")
    plot = [plot_curves(verdict.losses, verdict.baseline_losses)] if verdict.losses else []
    return "\n\n".join("\n".join(lines) for lines in (first, [*rest, *remarks], plot) if lines)


def describe_script(verdict: Verdict) -> str:
    """Describe one training of a script. The lists of checks are left to the report."""
    setting = " ".join(filter(None, [verdict.layout, verdict.precision, *verdict.features]))
    diagnosis, remarks = digest.diagnosis_and_remarks(verdict)
    folded = [finding for finding in verdict.findings if "follows" in finding.facts]
    first, *others = [str(finding) for finding in verdict.findings if finding not in folded] or [""]
    if codes := dict.fromkeys(finding.code for finding in folded):
        first += f"\n    Probably its consequences: {', '.join(codes)}"
    lines = [f"{verdict.verdict}  {verdict.case}" + (f" ({setting})" if setting else "")]
    lines += filter(None, [first, *diagnosis, *others, *remarks])
    if verdict.checks_run:
        lines.append(f"{len(verdict.checks_run)} checks ran. `ampcheck report` lists them.")
    return "\n  ".join(lines)


def headline(run: Run) -> str:
    """Return a text such as "AMP suite passed", or "Script failed" for `ampcheck check`."""
    return f"{'Script' if _is_of_a_script(run) else 'AMP suite'} {run.status}"


def _is_of_a_script(run: Run) -> bool:
    return {case.kind for case in run.cases} == {"script"}


def summary_lines(run: Run) -> list[str]:
    lines = [describe_setting(run), f"{digest.count_outcomes(run.cases)} in {run.seconds:.0f} s"]
    for reason, names in digest.cases_by_skip_reason(run.cases).items():
        lines.append(f"skipped {len(names)}, {reason}: {digest.abridge(names)}")
    if bugs := list(digest.cases_by_known_bug(run.cases)):
        lines.append(f"known bugs in Paddle: {digest.abridge(bugs, 2)}; see `ampcheck report`")
    if closest := digest.closest_to_bounds(run.cases, _CLOSEST_SHOWN):
        lines.append("closest to their bounds:")
        width = max(len(case.case) for case in closest)
        for case in closest:
            bound, share = digest.worst_bound(case)
            lines.append(f"  {case.case:<{width}}  {digest.percent(share):>4} of the {bound} bound")
    lines += [f"warning: {warning}" for warning in run.warnings]
    return [*lines, headline(run) + (f": {run.gap}" if run.gap else "")]


def describe_commits(run: Run) -> str:
    commits = {"commit": run.commit, "Paddle's commit": run.paddle_commit}
    return ", ".join(
        f"{name} {digest.short_commit(value)}" for name, value in commits.items() if value
    )


def describe_setting(run: Run) -> str:
    """Return a text such as "device cpu, Paddle 3.3.1, launcher fork, tier pr, seed 0"."""
    facts = {
        "device": run.device or "unknown",
        "Paddle": run.paddle_version or "unknown",
        "launcher": run.launcher,
        "tier": run.tier,
        "shard": run.shard,
        "seed": str(run.seed),
        "jitter": str(run.jitter or ""),
        "patched with": " and ".join(run.patches),
    }
    return ", ".join(f"{name} {value}" for name, value in facts.items() if value)
