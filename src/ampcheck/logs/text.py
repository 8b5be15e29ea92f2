"""Reads what trainers print: free text, `name: value` pairs and JSON Lines."""

import json
import re
import unicodedata
from collections.abc import Iterator

from ampcheck.errors import UsageError
from ampcheck.logs.collector import Collector
from ampcheck.logs.curve import NO_RANK
from ampcheck.logs.names import EVALUATION_WORDS, Match, match_loss, words
from ampcheck.logs.records import add_object
from ampcheck.logs.series import Position
from ampcheck.logs.source import Line, without_ci_prefix
from ampcheck.logs.values import COUNT, TENSOR_HEAD, is_blank

# These patterns match lower-case lines. Every repeat is bounded or cannot backtrack far.
_VALUE = (
    r"""(?: is| train)?(?:["']?\s{0,80}[:=]\s{0,80}|\s{1,80})"""
    r"""(?:tensor\(|array\(|np\.float\d\d\()?["'\[]{0,2}"""
    r"([-+]?(?:nan\b|inf(?:inity)?\b|1\.#[a-z]+|\.?\d+(?:[.,]\d+){0,5}(?:e[-+]?\d+)?))"
)
# Words and brackets after "loss" are part of its name, as in "loss train (now): 2.5".
_NAME_END = (
    r"[\w/]{0,40}\)?(?:(?: (?!scal|step|iter|epoch|batch)[a-z]{1,12}){0,2}"
    r"(?: ?[(\[][a-z ]{1,20}[)\]])?(?= ?[:=]))??"
)
# The first guess at the step. Beside "step", "iter" or "batch" usually counts micro-batches.
_COUNTERS = (
    r"(global[_ ]?steps?|num_updates|optimizer[_ ]step)",
    r"(?<![\w/])(?<!per )(?<!micro.)(?:train[_/]|training_|current_|_)?(step)(?:_id)?",
    r"(?<![\w/])(?<!per )(?:train[_/]|training_|current_|_)?(iteration|iter)",
    r"(?<![\w/])(?:(?<![a-z] )|(?<=train ))(steps|iters|update|it|batch)(?:[_ ]?idx?)?",
)
_EPOCH = re.compile(
    r"(?=ep|pa|第)(?<![a-z])(?<!best.)(?<!max.)(?<!num.)(?<!per.)(?<!total.)"
    r"(?:(?:epoch|ep|pass)(?:_id|\(\w+\)|s(?=\W{1,3}\d+/))?|第(?=\d+轮))"
    r"""["']?[\s:=#\[("']{0,9}(\d+(?:[.,]\d+)?(?:e-\d+)?)(?: ?(?:/|of) {0,4}\d+)?"""
)
# "[ 20/87]", "[2/5][20/87]", "train: 2 [20/87", "| 20/87", "[2, 20] loss" and "20 loss"; no date.
_NAMELESS = re.compile(
    r"(?:(?:\[ *|train: )(\d+)(?:/\d+)?(?:\] ?\[| \[|, (?=\s*\d+\] loss))|^|[\[(|][\]:,]{0,2})"
    r"\s{0,9}(\d{1,18})(?: ?/ {0,9}(\d{1,18})(?![\d/.:]| \d\d:)|(?=\]?,?\s{1,9}loss))"
)
_NAME_BACKWARDS = re.compile(r"[\w/.]*(?:[ -]([a-z_]+)(?![\w/]))?", re.ASCII)
_NOT_A_QUALIFIER = {"info", "debug", "warning", "warn", "error", "critical", "nan", "inf"}
_EVALUATION = re.compile(
    rf"\b(?:{'|'.join(EVALUATION_WORDS)})\b(?:\W{{0,3}}[:|\]]\W{{0,6}}loss|\W{{1,6}}"
    r"(?:(?:global.|(?:loss )?at )?(?:step|iter|batch|epoch|result|metric|set\b)"
    r"|(?<=[\[ ])\d+[\]/]))"
)
_RANK = re.compile(
    r"(?=[\[lgrwt])(?:\[default|(?<![a-z_])(?:(?:local_|global_)?rank|worker|trainer)(?:_id)?)"
    r"""["']?[ _:=\[]{0,3}(\d{1,6})"""
)
_BAR = re.compile(r"%\|.{0,400}? (\d{1,18})/(\d{1,18}) \[")
_NAN_SIGN = re.compile(r"nan iterations: *[1-9]|(?:grad\w{0,5}[ _]?|\bg)norm\W{1,9}nan\b")
_SKIPPED = re.compile(r"skip(?![a-z _]{0,30}[:=] *0)")
_NO_LOSS_ON_THIS_STAGE = re.compile(r"-1(?:[.,]0+)?")
_ANY_LOSS = re.compile(r"""(?<![\w/])loss["']? ?[:=] *([^\s,|]*)""")
LOSS_PATTERN = re.compile("loss" + _VALUE)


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


def read_text(lines: Iterator[Line], collector: Collector, pattern: re.Pattern[str] | None) -> None:
    reader = _TextReader(collector, pattern)
    for number, line in lines:
        while "=" in line and (head := TENSOR_HEAD.search(line)):
            rest = line[head.end() :] or without_ci_prefix(next(lines, (0, ""))[1])
            rest = re.sub(r"^(?:\[\w*\d\]:)?\s*\[?([^\])]*)\]?\)", r"\1", rest)
            line = line[: head.start()] + rest
        reader.read(number, line)


class _TextReader:
    def __init__(self, collector: Collector, pattern: re.Pattern[str] | None) -> None:
        self._collector, self._pattern = collector, pattern
        wanted = words(collector.column or "loss").split() or [""]
        self._keyword, self._wants_training = wanted[-1], EVALUATION_WORDS.isdisjoint(wanted)
        self._pairs = re.compile(f"({_name_pattern(wanted)}{_NAME_END}){_VALUE}")
        chosen = words(collector.selection.step or "").split()
        counters = [rf"(?<![\w/])({_name_pattern(chosen)})"] if chosen else _COUNTERS
        self._counters = [re.compile(name + COUNT) for name in counters]
        self._bar: tuple[int, int] | None = None
        self._used_bar: tuple[int, int] | None = None
        self._last = Position(0, "")
        self._epoch: str | None = None
        self._is_evaluating = False

    def read(self, number: int, original: str) -> None:
        line = original.lower()
        if "%|" in line and (bars := _BAR.findall(line)):
            self._bar = int(bars[-1][0]), int(bars[-1][1])
        if not line.isascii():
            line = unicodedata.normalize("NFKC", line).replace("\N{MINUS SIGN}", "-")
        if "epoch" in line and (epoch := _EPOCH.search(line)):
            self._epoch, self._is_evaluating = epoch[1], False
        if "eval " in line and (mark := re.search("eval (begin|samples)", line)):
            self._is_evaluating = mark[1] == "begin"  # paddle.Model's lines look alike in both
        may_count = self._keyword in line or '"value"' in line or "nan" in line
        if self._pattern:
            self._read_pattern(self._pattern, number, original.rstrip("\n"), line)
        elif may_count and not self._read_json(number, original):
            self._read_pairs(number, line)

    def _read_pattern(self, pattern: re.Pattern[str], number: int, text: str, line: str) -> None:
        """Apply --pattern. Unnamed groups are the loss alone, or the step and then the loss."""
        if found := pattern.search(text) or pattern.search(without_ci_prefix(text).strip()):
            loss = pattern.groupindex.get("loss", pattern.groups)
            step = pattern.groupindex.get("step", int(loss == 2 and not pattern.groupindex))
            place = self._places(number, line)[0]
            if not step or place.step != found[step]:
                place = Position(number, found[step] if step else None, rank=place.rank)
            place = place._replace(epoch=self._epoch if step else None)
            self._collector.add("loss", Match.EXACT, (found[loss] or "").rstrip(",;|"), place)

    def _read_json(self, number: int, line: str) -> bool:
        if (start := line.find('{"')) < 0 and (start := line.find('{ "')) < 0:
            return False
        is_whole_line = not without_ci_prefix(line[:start]).strip()
        try:
            record, _ = json.JSONDecoder().raw_decode(line, start)
        except (ValueError, RecursionError):
            if is_cut := is_whole_line and "}" not in line:
                self._collector.notices.add("cut", f"line {number} is cut short, and is left out")
            return is_cut
        has_step_outside = not is_whole_line and self._places(number, line[:start].lower())[0].step
        return not has_step_outside and add_object(self._collector, number, record)

    def _read_pairs(self, number: int, line: str) -> None:
        collector, pairs = self._collector, list(self._pairs.finditer(line))
        found = [(*named, pair[2]) for pair in pairs if (named := self._identify(line, pair))]
        places = self._places(number, line)
        place, last = places[0], self._last
        goes_on = _is_lower(last.step, place.step or "") and place.counter == last.counter
        self._is_evaluating &= not (goes_on and place.total == last.total)
        if self._is_evaluating and self._wants_training:
            return
        if not any(match < Match.GUESS for _, match, _ in found):
            self._read_without_loss(line, place, is_expected=goes_on and not pairs)
        # A killed process can leave "step: 1" of "step: 12", which would discard the whole run.
        end = places[-1].step
        if found and end and line.endswith(str(end)) and _is_lower(end, last.step):
            collector.notices.add("cut", f"line {number} is cut short, and is left out")
            return
        # Two processes that write at once can put two records on one line.
        in_pairs = len(places) == len(found) and len({name for name, _, _ in found}) == 1
        for index, (name, match, value) in enumerate(found):
            place = places[index if in_pairs else 0]
            is_sure = match <= (Match.CLOSE if re.search("epoch|step|iter", line) else Match.EXACT)
            if self._keyword == "loss" and _NO_LOSS_ON_THIS_STAGE.fullmatch(value):
                message = f"line {number}: a loss of -1 marks an early pipeline stage; left out"
                collector.notices.add("stage", message)
            elif place.step:
                if place.counter != self._last.counter and "global" not in place.counter:
                    is_only = sum(bool(counter.search(line)) for counter in self._counters) == 1
                    collector.unsure_counter = "" if is_only else place.counter
                self._last = place
                collector.add(name, match, value, place)
            elif is_sure or collector.column:
                collector.add(name, match, value, self._with_bar(line, place))
            else:
                collector.note_other_names([name])

    def _read_without_loss(self, line: str, place: Position, is_expected: bool) -> None:
        if _EVALUATION.search(line) or self._keyword != "loss" or not self._wants_training:
            return
        # Megatron-LM counts a NaN loss, or drops it. A step that the scaler skips is only a gap.
        if (sign := _NAN_SIGN.search(line)) and ("iter" in sign[0] or not _SKIPPED.search(line)):
            self._collector.add("", None, None, place)
        elif is_expected and (loss := _ANY_LOSS.search(line)):
            message = f"line {place.line}: the loss {loss[1]!r:.40} is no number; try --pattern"
            is_ambiguous = not is_blank(loss[1])
            self._collector.notices.add(f"unread {is_ambiguous}", message, is_ambiguous)

    def _places(self, number: int, line: str) -> list[Position]:
        """Return a place for each record on the line, or one with no step if it has no counter."""
        ranks = [int(rank) for rank in _RANK.findall(line)] or [NO_RANK]
        epoch = own[1] if (own := _EPOCH.search(line)) else None
        counts = next(filter(None, (counter.findall(line) for counter in self._counters)), [])
        if not counts and "%|" not in line and not self._collector.selection.step:
            count = _NAMELESS.search(rest := without_ci_prefix(_EPOCH.sub("|", line)))
            # After the loss, "(45/100)" is an accuracy.
            if count and ("[" in count[0] or "loss" in rest[count.end() :]):
                counts, epoch = [("nameless counter", count[2], count[3])], epoch or count[1]
        ranks += ranks[-1:] * len(counts)
        record = line[:2000]  # many are held at once
        return [
            Position(
                number, step, name, int(total or 0) or None, epoch or self._epoch, rank, record
            )
            for (name, step, total), rank in zip(counts, ranks, strict=False)
        ] or [Position(number, epoch=epoch, rank=ranks[0], record=record)]

    def _with_bar(self, line: str, place: Position) -> Position:
        """Add the progress bar's count, if the bar has moved or the loss is written inside it."""
        is_inside = "%|" in line and line.rstrip().endswith("]")
        bar = self._bar if is_inside or self._bar != self._used_bar else None
        self._used_bar = self._bar
        epoch = place.epoch or (self._epoch if is_inside else None)
        return place._replace(bar=bar[0], total=bar[1], epoch=epoch) if bar else place

    def _identify(self, line: str, pair: re.Match[str]) -> tuple[str, Match] | None:
        """Return the value's whole name and its match: "loss" may be the end of "eval_loss"."""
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
        is_evaluation = _EVALUATION.search(line, max(start - 200, 0), pair.end())
        is_mean_of_run = name == "train_loss" and "train_runtime" in line and not column
        if match is None or (is_evaluation and self._wants_training) or is_mean_of_run:
            self._collector.note_other_names([name])
            return None
        return name, match


def _name_pattern(name: list[str]) -> str:
    return r"[\W_]{0,3}".join(map(re.escape, name))


def _is_lower(step: object, other: object) -> bool:
    return (len(str(step)), str(step)) < (len(str(other)), str(other))
