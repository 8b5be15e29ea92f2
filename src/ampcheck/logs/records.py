"""Named fields, as in a table's row or a JSON object."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ampcheck.logs.collector import Collector
from ampcheck.logs.curve import NO_RANK
from ampcheck.logs.names import EVALUATION_WORDS, Match, Selection, match_loss, words
from ampcheck.logs.series import Place
from ampcheck.logs.values import is_blank, parse_step

_ROLES = {
    "run": ("run", "run name"),
    "split": ("split", "mode", "phase", "stage"),
    "rank": ("rank", "global rank", "rank id", "local rank", "worker"),
    "epoch": ("epoch", "epoch id", "train epoch"),
    "norm": ("grad norm", "train grad norm", "gradient norm", "global norm"),
}


class Fields(NamedTuple):
    """Which position holds what. A tag names the quantity in each row of an export."""

    names: tuple[str, ...]
    losses: list[int]
    step: int | None
    roles: dict[str, int]


@functools.lru_cache(256)
def find_fields(names: tuple[str, ...], selection: Selection) -> Fields:
    plain, column = [words(name) for name in names], selection.column

    def find(*wanted: str) -> int | None:
        return next((plain.index(name) for name in wanted if name in plain), None)

    losses = [index for index, name in enumerate(names) if match_loss(name, column) is not None]
    if "train runtime" in plain and not column:  # a trainer's closing row holds the run's mean
        losses = [index for index in losses if plain[index] != "train loss"]
    step, value, tag = find(*selection.step_names), find("value"), None
    if value is not None and losses in ([], [value]):
        step = find(*selection.step_names, "id")
        tag = None if column and losses else find("tag", "metric", "key", "name")
        losses = [value] if step is not None and (losses or tag is not None) else []
    elif value in losses:
        losses.remove(value)
    roles = {"tag": tag} | {role: find(*wanted) for role, wanted in _ROLES.items()}
    return Fields(names, losses, step, {role: i for role, i in roles.items() if i is not None})


def add_row(collector: Collector, line: int, fields: Fields, row: Sequence[object]) -> None:
    cells = {role: row[index] for role, index in fields.roles.items()}
    if words(str(cells.get("split"))) in EVALUATION_WORDS:
        return
    rank = parse_step(cells.get("rank", NO_RANK), ".")
    place = Place(line, epoch=cells.get("epoch"), rank=NO_RANK if rank is None else rank)
    if fields.step is not None and not is_blank(row[fields.step]):
        place = place._replace(step=row[fields.step], counter=fields.names[fields.step])
    if str(cells.get("norm")).lower() == "nan" and all(is_blank(row[i]) for i in fields.losses):
        return collector.add_vanished(place)
    for index in fields.losses:
        name = str(cells.get("tag", fields.names[index])).strip()
        name = f"{cells['run']} - {name}" if "run" in cells else name
        if (match := match_loss(name, collector.column)) is None:
            collector.pass_over([name])
        elif place.counter or fields.step is None or not is_blank(row[index]):
            collector.add(name, match, row[index], place)


def add_object(collector: Collector, line: int, record: Mapping[str, object]) -> bool:
    """Whether the object has a field for the loss."""
    flat = dict(_flatten(record, ""))
    fields = find_fields(tuple(flat), collector.selection)
    if fields.step is None:  # without a step, only a sure name is more than a setting or a summary
        names = (fields.names[index] for index in fields.losses)
        limit = Match.CLOSE if collector.column else Match.EXACT
        usable = any((match_loss(name, collector.column) or 0) <= limit for name in names)
    else:
        usable = bool(fields.losses) or "norm" in fields.roles
    if usable:
        add_row(collector, line, fields, list(flat.values()))
    if not (usable and fields.losses):
        collector.pass_over(flat)
    return usable


def _flatten(record: Mapping[str, object], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in record.items():
        if isinstance(value, dict) and prefix.count("/") < 4:
            is_wrapper = key in ("metrics", "data", "logs", "scalars")
            yield from _flatten(value, prefix if is_wrapper else f"{prefix}{key}/")
        else:
            yield prefix + key, value
