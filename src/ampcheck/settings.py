"""Settings: the defaults, under [tool.ampcheck] in pyproject.toml, under the command line."""

import difflib
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ampcheck.errors import UsageError
from ampcheck.files import read_toml
from ampcheck.tolerances import Tolerances, load_tolerances

DEFAULT_STEPS = 20
MAX_STEPS = 1_000_000
MAX_SEED = 2**31 - 1
CHOICES = {"device": ("auto", "gpu", "cpu"), "launcher": ("fork", "paddle"), "tier": ("pr", "full")}


@dataclass(frozen=True)
class Settings:
    device: str = "auto"
    launcher: str | None = None
    tier: str = "pr"
    strict: bool = False
    seed: int = 0
    steps: int = DEFAULT_STEPS
    results: Path = Path("amp-results")
    data: Path | None = None
    tokenizer: Path | None = None
    data_dtype: str | None = None
    data_cache: bool = True
    validation_fraction: float = 0.1
    stall_seconds: float | None = None
    fixed_bugs: tuple[str, ...] = ()
    """Known bugs that this Paddle has fixed, and which therefore excuse nothing."""
    tolerances: Tolerances = field(default_factory=load_tolerances)
    tolerances_file: Path | None = None
    """One that the command line named. A repeated run finds pyproject.toml's by itself."""
    chosen: frozenset[str] = frozenset()
    """The keys that were given. A default that overrides pyproject.toml must be repeated too."""

    def command(
        self, case: str, patches: Iterable[str] = (), *, source: str = "", reads_text: bool = True
    ) -> str:
        """Repeats a case under these settings. `source` is that of a user's own model."""
        words = ["ampcheck run", shlex.quote(case), *self.flags(reads_text=reads_text)]
        words += [f"--model {shlex.quote(source)}"] if source else []
        return " ".join([*words, *(f"--patch {shlex.quote(name)}" for name in patches)])

    def flags(self, *, reads_text: bool = True) -> list[str]:
        text = ("data", "tokenizer", "data_dtype") if reads_text else ()
        names = ("device", "launcher", "seed", "steps", *text)
        values = {name: getattr(self, name) for name in names if name in self.chosen}
        values |= {"tolerances": self.tolerances_file}
        values |= {"fixed_bugs": ",".join(self.fixed_bugs) or None}
        return [
            f"--{name.replace('_', '-')} {shlex.quote(str(value))}"
            for name, value in values.items()
            if value is not None
        ]

    def unused_tolerances(self, models: Collection[str]) -> list[str]:
        """A warning for each model that has bounds of its own and is not among `models`."""
        tables = (name.split(".") for name in self.tolerances.tables)
        warnings = []
        for name in sorted({keys[1] for keys in tables if keys[0] == "model"} - set(models)):
            close = difflib.get_close_matches(name.lower(), models, n=1)
            warnings.append(
                f"The tolerances for model.{name} were not used: this run knows no such model."
                + (f" Did you mean {close[0]}?" if close else "")
            )
        return warnings


def _whole(low: int, high: int) -> tuple[Callable[[Any], bool], str]:
    return lambda x: type(x) is int and low <= x <= high, f"a whole number from {low} to {high:,}"


def _between(low: float, high: float) -> tuple[Callable[[Any], bool], str]:
    return lambda x: type(x) in (int, float) and low < x < high, f"between {low} and {high}"


def _is_path(value: Any) -> bool:
    return isinstance(value, str | Path) and value != "" and "\0" not in str(value)


def _is_names(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)


_PATHS = ("results", "data", "tokenizer")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    **{key: (words.__contains__, " or ".join(words)) for key, words in CHOICES.items()},
    **dict.fromkeys(_PATHS, (_is_path, "a path")),
    **dict.fromkeys(("strict", "data_cache"), (lambda x: isinstance(x, bool), "true or false")),
    "seed": _whole(0, MAX_SEED),
    "steps": _whole(DEFAULT_STEPS, MAX_STEPS),
    "data_dtype": (lambda x: isinstance(x, str), 'a dtype such as "uint16"'),
    "fixed_bugs": (_is_names, "a list of known bugs' ids"),
    "validation_fraction": _between(0, 1),
    "stall_seconds": _between(0, 86400),
    "tolerances": (lambda x: _is_path(x) or isinstance(x, dict), "a path or a table of bounds"),
}


def load_settings(folder: Path, options: Mapping[str, Any] | None = None) -> Settings:
    """Read the pyproject.toml nearest to `folder`. Options that are None were not given."""
    settings = Settings()
    projects = (parent / "pyproject.toml" for parent in (folder, *folder.parents))
    if project := next((file for file in projects if file.is_file()), None):
        table = {"results": settings.results, **_own_table(project)}
        settings = _updated(settings, table, project.parent, f"{project} [tool.ampcheck]")
    given = {key: value for key, value in (options or {}).items() if value is not None}
    settings = _updated(settings, given, Path(), "the command line")
    if "tolerances" in given and _is_path(given["tolerances"]):
        settings = replace(settings, tolerances_file=Path(given["tolerances"]))
    if not settings.data and (settings.tokenizer or settings.data_dtype):
        raise UsageError("tokenizer and data_dtype describe a data file: give one, with --data.")
    return settings


def _own_table(project: Path) -> dict[str, Any]:
    """A table with nearly the right name is an error, or its settings would be lost in silence."""
    document = read_toml(project)
    entries: dict[tuple[str, ...], Any] = {(key,): value for key, value in document.items()}
    for key, value in document.items():
        if key.lower() in ("tool", "tools") and isinstance(value, dict):
            entries |= {(key, name): table for name, table in value.items()}
    for keys, value in entries.items():
        is_meant = re.sub("[-_ ]", "", keys[-1].lower()) == "ampcheck"
        if is_meant and (keys != ("tool", "ampcheck") or not isinstance(value, dict)):
            raise UsageError(f"{project}: {'.'.join(keys)} must be the table [tool.ampcheck].")
    return dict(entries.get(("tool", "ampcheck"), {}))


def _updated(settings: Settings, values: Mapping[str, Any], base: Path, origin: str) -> Settings:
    changes: dict[str, Any] = {}
    for key, value in values.items():
        if key not in _RULES:
            close = difflib.get_close_matches(key.lower(), _RULES, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(_RULES)}."
            raise UsageError(f"{origin}: {key} is not a setting. {hint}")
        is_valid, wanted = _RULES[key]
        if key in CHOICES and isinstance(value, str):
            value = value.lower()
        if key == "fixed_bugs" and isinstance(value, str):
            value = value.replace(",", " ").split()
        if not is_valid(value):
            is_quoted = isinstance(value, str) and re.fullmatch("[0-9.]+|true|false", value)
            hint = ", without quotes" if is_quoted and key not in CHOICES else ""
            raise UsageError(f"{origin}: {key}={value!r} must be {wanted}{hint}.")
        if key in (*_PATHS, "tolerances") and _is_path(value):
            value = base / os.path.expanduser(value)
        if key == "tolerances" and isinstance(value, dict):
            value = settings.tolerances.overridden(value, origin)
        elif key == "tolerances":
            value = settings.tolerances.overridden(read_toml(value), str(value))
        changes[key] = tuple(value) if isinstance(value, list) else value
    return replace(settings, chosen=settings.chosen.union(changes), **changes)
