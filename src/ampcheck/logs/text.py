"""What trainers print: lines of prose and `name: value` pairs, JSON Lines among them."""

import json
import re
import unicodedata
from collections.abc import Iterable

from ampcheck.logs.collector import Collector
from ampcheck.logs.curve import NO_RANK
from ampcheck.logs.names import EVALUATION_WORDS, Match, match_loss, words
from ampcheck.logs.records import add_object
from ampcheck.logs.source import Line, without_ci_prefix

# These patterns meet lines in lower case. Every repeat is bounded or cannot backtrack far.
_VALUE = (
    r"""(?:["']?\s{0,80}[:=]\s{0,80}|\s{1,80})"""
    r"""(?:tensor\(|array\(|np\.float\d\d\()?["'\[]{0,2}"""
    r"([-+]?(?:nan\b|inf(?:inity)?\b|1\.#[a-z]+|\.?\d+(?:[.,]\d+){0,5}(?:e[-+]?\d+)?))"
)
_WHOLE = (
    r"""["']?[\s:=#\[("']{0,40}"""
    r"(\d{1,3}(?:[,.]\d{3}){1,5}|\d(?:\.\d+)?e\+?\d+|\d+(?:\.0+)?)(?!\d|\.\d)"
)
_STEPS = [
    re.compile(name + _WHOLE)
    for name in (
        r"global[_ ]?steps?",
        r"(?<![\w/])(?<!per )(?:train[_/]|training_|current_|_)?(?:step|iteration|iter)",
        r"(?<![\w/])(?<![a-z] )(?:steps|iters|num_updates|batch)",
    )
]
_NAME_BACKWARDS = re.compile(r"[\w/.]*(?:[ -]([a-z_]+)(?![\w/]))?", re.ASCII)
_NOT_A_QUALIFIER = {"info", "debug", "warning", "warn", "error", "critical", "nan", "inf"}
_EVALUATION = re.compile(
    rf"\b(?:{'|'.join(EVALUATION_WORDS)})\b"
    r"(?:\W{1,6}(?:global.|at )?(?:step|iter|epoch|result|metric)|\W{0,3}[:|\]]\W{0,6}loss)"
)
_RANK = re.compile(r"\[(?:rank|default)[ _:=]?(\d{1,6})\]")
_BAR = re.compile(r"%\|[^|]{0,400}\| *(\d{1,18})/\d+ \[")
_EPOCH = re.compile("epoch" + _VALUE)
_MEGATRON_NAN = re.compile(r"number of nan iterations: *[1-9]")
_NO_LOSS_ON_THIS_STAGE = re.compile(r"-1(?:[.,]0+)?")
_LOOSE_LOSS = re.compile("loss" + _VALUE)
_DECODER = json.JSONDecoder()


def mentions_a_loss(line: str) -> bool:
    return bool(_LOOSE_LOSS.search(line.lower()))


def rank_of(line: str) -> int:
    prefix = _RANK.search(line, 0, 400)
    return int(prefix[1]) if prefix else NO_RANK


def read_text(lines: Iterable[Line], collector: Collector) -> None:
    reader = _TextReader(collector)
    for number, line in lines:
        reader.read(number, line)


class _TextReader:
    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        wanted = words(collector.column or "loss").split() or [""]
        self._keyword = wanted[-1]
        name = r"[\W_]{0,3}".join(map(re.escape, wanted))
        self._pairs = re.compile(rf"({name}[\w/]{{0,40}}\)?){_VALUE}")
        self._bar: int | None = None
        self._used_bar: int | None = None
        self._last_step = ""

    def read(self, number: int, original: str) -> None:
        line = original.lower()
        if "%|" in line and (bars := _BAR.findall(line)):
            self._bar = int(bars[-1])
        if "nan iterations" in line and "lm loss" not in line and _MEGATRON_NAN.search(line):
            line = f"lm loss: nan | {line}"  # Megatron-LM counts a NaN loss instead of printing it
        if not line.isascii():
            line = unicodedata.normalize("NFKC", line).replace("\N{MINUS SIGN}", "-")
        could_hold_loss = self._keyword in line or '"value"' in line
        if could_hold_loss and not self._read_json(number, original):
            self._read_pairs(number, line)

    def _read_json(self, number: int, line: str) -> bool:
        if (start := line.find('{"')) < 0 and (start := line.find('{ "')) < 0:
            return False
        is_whole_line = not without_ci_prefix(line[:start]).strip()
        try:
            record, _ = _DECODER.raw_decode(line, start)
        except (ValueError, RecursionError):
            if is_cut := is_whole_line and "}" not in line:
                self._collector.notices.add("cut", f"line {number} is cut short, and is left out")
            return is_cut
        has_step_outside = not is_whole_line and _find_steps(line[:start].lower())
        return not has_step_outside and add_object(self._collector, number, record)

    def _read_pairs(self, number: int, line: str) -> None:
        found = [
            (name, match, pair[2])
            for pair in self._pairs.finditer(line)
            for name, match in [self._identify(line, pair)]
            if match is not None
        ]
        if not found:
            return
        steps = _find_steps(line)
        # A killed process can leave "step: 1" of "step: 12", which would discard the whole run.
        if steps and line.endswith(steps[-1]) and _is_lower(steps[-1], self._last_step):
            self._collector.notices.add("cut", f"line {number} is cut short, and is left out")
            return
        rank = rank_of(line)
        bar, epoch = (None, None) if steps else self._progress(line)
        # Two processes that write at once can put two records on one line.
        in_pairs = len(steps) == len(found) and len({name for name, _, _ in found}) == 1
        for index, (name, match, value) in enumerate(found):
            if self._keyword == "loss" and _NO_LOSS_ON_THIS_STAGE.fullmatch(value):
                message = f"line {number}: a loss of -1 marks an early pipeline stage; left out"
                self._collector.notices.add("stage", message)
            elif steps:
                self._last_step = steps[index if in_pairs else 0]
                self._collector.add(number, name, match, value, self._last_step, rank)
            elif match == Match.EXACT or self._collector.column:
                self._used_bar = self._bar
                self._collector.add(number, name, match, value, None, rank, bar=bar, epoch=epoch)
            else:
                self._collector.pass_over([name])

    def _progress(self, line: str) -> tuple[int | None, str | None]:
        """The progress bar's count and the epoch, for a line with no step."""
        # A bar that has not moved is stale, unless the loss is written inside it.
        is_fresh = self._bar != self._used_bar or ("%|" in line and line.rstrip().endswith("]"))
        epoch = _EPOCH.search(line)
        return self._bar if is_fresh else None, epoch[1] if epoch else None

    def _identify(self, line: str, pair: re.Match[str]) -> tuple[str, Match | None]:
        """The whole name of a value: "loss" may be the end of "eval_loss" or of "sop loss"."""
        start, column = pair.start(), self._collector.column
        before = _NAME_BACKWARDS.match(line[max(start - 60, 0) : start][::-1])
        assert before is not None
        name = bare = (before[0][::-1] + pair[1]).lstrip("./")
        if before[1]:
            bare = name[len(before[1]) + 1 :]
            name = bare if before[1][::-1] in _NOT_A_QUALIFIER else name
        match = match_loss(name, column)
        if column and match is None and match_loss(bare, column) is not None:
            match = Match.GUESS
        if not column and _EVALUATION.search(line, max(start - 200, 0), pair.end()):
            match = None
        if name == "train_loss" and "train_runtime" in line and not column:
            match = None  # the mean over the whole run
        if match is None:
            self._collector.pass_over([name])
        return name, match


def _is_lower(step: str, other: str) -> bool:
    return (len(step), step) < (len(other), other)


def _find_steps(line: str) -> list[str]:
    for pattern in _STEPS:
        if steps := pattern.findall(line):
            return steps
    return []
