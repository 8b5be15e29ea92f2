"""Named fields, as in a table's row or a JSON object."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ampcheck.logs.collector import Collector
from ampcheck.logs.curve import NO_RANK
from ampcheck.logs.names import EVALUATION_WORDS, STEP_NAMES, Match, match_loss, words
from ampcheck.logs.values import is_blank, parse_step


@dataclass(frozen=True)
class Fields:
    """Which position holds what."""

    names: tuple[str, ...]
    losses: tuple[int, ...]
    step: int | None
    tag: int | None
    """Names the quantity in each row of a VisualDL or TensorBoard export."""
    run: int | None
    split: int | None
    rank: int | None
    epoch: int | None


@functools.lru_cache(256)
def find_fields(names: tuple[str, ...], column: str | None) -> Fields:
    plain = [words(name) for name in names]

    def find(*wanted: str) -> int | None:
        return next((plain.index(name) for name in wanted if name in plain), None)

    losses = [index for index, name in enumerate(names) if match_loss(name, column) is not None]
    if "train runtime" in plain and not column:  # a trainer's closing row holds the run's mean
        losses = [index for index in losses if plain[index] != "train loss"]
    step, value, tag = find(*STEP_NAMES), find("value"), None
    if value is not None and losses in ([], [value]):
        step = find(*STEP_NAMES, "id")
        tag = None if column and losses else find("tag", "metric", "key", "name")
        losses = [value] if step is not None and (losses or tag is not None) else []
    elif value in losses:
        losses.remove(value)
    return Fields(
        names=names,
        losses=tuple(losses),
        step=step,
        tag=tag,
        run=find("run", "run name"),
        split=find("split", "mode", "phase", "stage"),
        rank=find("rank"),
        epoch=find("epoch"),
    )


def add_row(collector: Collector, line: int, fields: Fields, row: Sequence[object]) -> None:
    if fields.split is not None and words(str(row[fields.split])) in EVALUATION_WORDS:
        return
    step = None if fields.step is None else row[fields.step]
    rank = None if fields.rank is None else parse_step(row[fields.rank], ".")
    for index in fields.losses:
        name = fields.names[index] if fields.tag is None else str(row[fields.tag]).strip()
        if fields.run is not None:
            name = f"{row[fields.run]} - {name}"
        if (match := match_loss(name, collector.column)) is None:
            collector.pass_over([name])
        elif fields.step is not None and is_blank(step):
            if not is_blank(row[index]):
                collector.notices.add("no step", f"line {line}: a loss with no step is left out")
        else:
            epoch = None if fields.epoch is None else row[fields.epoch]
            known_rank = rank if rank is not None and 0 <= rank < 1 << 20 else NO_RANK
            collector.add(line, name, match, row[index], step, known_rank, epoch=epoch)


def add_object(collector: Collector, line: int, record: Mapping[str, object]) -> bool:
    """Whether the object has a field for the loss."""
    flat = dict(_flatten(record, ""))
    fields = find_fields(tuple(flat), collector.column)
    if fields.step is None:  # without a step, only a sure name is more than a setting or a summary
        names = (fields.names[index] for index in fields.losses)
        limit = Match.CLOSE if collector.column else Match.EXACT
        usable = any((match_loss(name, collector.column) or 0) <= limit for name in names)
    else:
        usable = bool(fields.losses)
    if usable:
        add_row(collector, line, fields, list(flat.values()))
    else:
        collector.pass_over(flat)
    return usable


def _flatten(record: Mapping[str, object], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in record.items():
        if isinstance(value, dict) and prefix.count("/") < 4:
            is_wrapper = key in ("metrics", "data", "logs", "scalars")
            yield from _flatten(value, prefix if is_wrapper else f"{prefix}{key}/")
        else:
            yield prefix + key, value
