"""The bounds on every error, by dtype and level, read from TOML."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ampcheck.errors import UsageError
from ampcheck.files import read_toml

DEFAULT_FILE = Path(__file__).with_name("tolerances.toml")
FORMAT_VERSION = 1
FLOORS = {
    **{bound: f"{bound}_floors" for bound in ("gradient", "systematic", "forward_loss", "buffer")},
    **dict.fromkeys(("loss_rtol", "loss_atol"), "loss_floors"),
}
"""For each bound that a multiple of the run's floor can replace, the key of that multiple."""
BOUNDS = (
    *FLOORS,
    *dict.fromkeys(FLOORS.values()),
    "reduction",
    "update",
    "twin_loss",
    "twin_gradient",
)
PRECISIONS = ("fp32", "fp16.O1", "fp16.O2", "bf16.O1", "bf16.O2")


@dataclass(frozen=True)
class Tolerances:
    tables: Mapping[str, Mapping[str, float]]
    """Bounds by table name, such as "bf16.O2" or "model.resnext.bf16.O2"."""

    def bounds(self, dtype: str, level: str | None, model: str = "") -> dict[str, float]:
        table = table_name(dtype, level)
        return {**self.tables[table], **self.tables.get(f"model.{model}.{table}", {})}

    def overridden(self, document: Mapping[str, object], origin: str) -> "Tolerances":
        """Return these tolerances with those in `document` on top.

        A general bound also replaces the models' own. A user's bound turns its floor off, unless
        the document gives the floor's multiple too.
        """
        tables = {name: dict(bounds) for name, bounds in self.tables.items()}
        entries = list(_entries(document, origin))
        if self.tables:
            entries[:0] = [(table, FLOORS[key], 0.0) for table, key, _ in entries if key in FLOORS]
        for table, bound, _ in entries:
            for name, bounds in tables.items():
                if name.endswith(f".{table}"):
                    bounds.pop(bound, None)
        for table, bound, value in entries:
            tables.setdefault(table, {})[bound] = value
        return Tolerances(tables)


def table_name(dtype: str, level: str | None) -> str:
    return "fp32" if dtype == "fp32" else f"{dtype}.{level or 'O1'}"


def load_tolerances(path: Path | None = None) -> Tolerances:
    """Load the default bounds, with those in `path` on top."""
    tolerances = Tolerances({})
    for file in filter(None, [DEFAULT_FILE, path]):
        tolerances = tolerances.overridden(read_toml(file), str(file))
    return tolerances


def _entries(document: Mapping[str, object], origin: str) -> Iterator[tuple[str, str, float]]:
    seen: dict[tuple[str, ...], str] = {}
    for keys, value in _leaves(document):
        if keys == ("version",):
            if value != FORMAT_VERSION:
                raise UsageError(
                    f"{origin} has version={value!r}, and this release reads version "
                    f"{FORMAT_VERSION}. Write version = {FORMAT_VERSION}, or upgrade ampcheck."
                )
            continue
        *table, bound = keys
        name = ".".join(keys)
        if ".".join(table[2:] if table[:1] == ["model"] else table) not in PRECISIONS:
            raise UsageError(
                f"{origin}: {name} is in no known table. The tables are {', '.join(PRECISIONS)}, "
                "each also under model.NAME."
            )
        if bound not in BOUNDS:
            raise UsageError(f"{origin}: {name} is unknown. The bounds are {', '.join(BOUNDS)}.")
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not 0 <= value < math.inf
        ):
            raise UsageError(f"{origin}: {name}={value!r} must be a finite number, 0 or more.")
        if table[0] == "model":  # a model's name, like a case's, may be typed in any letter case
            table[1] = table[1].lower()
            if not re.fullmatch("[a-z][a-z0-9]*", table[1]):
                raise UsageError(
                    f"{origin}: {name} is for no model. Write the name that the Model has, "
                    "which is one word of letters and digits."
                )
        if (first := seen.setdefault((*table, bound), name)) != name:
            raise UsageError(f"{origin}: {name} repeats {first}. Keep one.")
        yield ".".join(table), bound, float(value)


def _leaves(table: Mapping[str, object]) -> Iterator[tuple[tuple[str, ...], object]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from (((key, *keys), leaf) for keys, leaf in _leaves(value))
        else:
            yield (key,), value
