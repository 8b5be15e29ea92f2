"""Lines that the user describes with a regular expression."""

import re
from collections.abc import Iterable

from ampcheck.errors import UsageError
from ampcheck.logs.collector import Collector
from ampcheck.logs.names import Match
from ampcheck.logs.source import Line, without_ci_prefix
from ampcheck.logs.text import rank_of


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(re.sub(r"\(\?<(?=step>|loss>)", "(?P<", pattern), re.IGNORECASE)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"--pattern {pattern!r} is not a regular expression: {error}.") from error
    if "loss" not in compiled.groupindex and (compiled.groupindex or compiled.groups not in (1, 2)):
        raise UsageError(
            f"--pattern {pattern!r} needs a group named loss, and may have one named step: "
            r"'it (?P<step>\d+) cost (?P<loss>\S+)'."
        )
    return compiled


def read_pattern(pattern: re.Pattern[str], lines: Iterable[Line], collector: Collector) -> None:
    """Groups without names are the loss alone, or the step and then the loss."""
    loss = pattern.groupindex.get("loss", pattern.groups)
    step = pattern.groupindex.get("step", 1 if loss == 2 and not pattern.groupindex else None)
    for number, line in lines:
        text = line.rstrip("\n")
        if found := pattern.search(text) or pattern.search(without_ci_prefix(text).strip()):
            value = (found[loss] or "").rstrip(",;|")
            at = found[step] if step else None
            collector.add(number, "loss", Match.EXACT, value, at, rank_of(line))
