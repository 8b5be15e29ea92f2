"""Loads the settings. The command line overrides pyproject.toml, which overrides the defaults."""

import os
import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ampcheck.errors import UsageError
from ampcheck.files import read_toml
from ampcheck.options import MIN_STEPS, OPTIONS, flag, is_path
from ampcheck.text import did_you_mean
from ampcheck.tolerances import Tolerances, load_tolerances

_PATHS = ("results", "data", "tokenizer", "tolerances")


@dataclass(frozen=True)
class Settings:
    device: str = "auto"
    launcher: str | None = None
    tier: str = "pr"
    strict: bool = False
    seed: int = 0
    jitter: int = 0
    steps: int = MIN_STEPS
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
    """The file named on the command line, which the command to repeat a case must name too."""
    chosen: frozenset[str] = frozenset()
    """The keys that were set explicitly, even if to their default values."""

    def command(
        self, case: str, patches: Iterable[str] = (), *, source: str = "", reads_text: bool = True
    ) -> str:
        """Return the command that repeats a case. `source` locates a user's own model."""
        words = ["ampcheck run", shlex.quote(case), *self.flags(reads_text=reads_text)]
        words += [f"--model {shlex.quote(source)}"] if source else []
        return " ".join([*words, *(f"--patch {shlex.quote(name)}" for name in patches)])

    def flags(self, *, reads_text: bool = True) -> list[str]:
        """Return the command-line options that give these settings."""
        text = ("data", "tokenizer", "data_dtype") if reads_text else ()
        names = ("device", "launcher", "seed", "jitter", "steps", *text)
        values = {name: getattr(self, name) for name in names if name in self.chosen}
        values |= {"tolerances": self.tolerances_file}
        values |= {"fixed_bugs": ",".join(self.fixed_bugs) or None}
        return [
            f"{flag(name)} {shlex.quote(str(value))}"
            for name, value in values.items()
            if value is not None
        ]

    def unused_tolerances(self, models: Collection[str]) -> list[str]:
        """Return a warning for each model that has its own bounds and is not among `models`."""
        tables = (name.split(".") for name in self.tolerances.tables)
        return [
            f"The tolerances for model.{name} were not used: this run knows no such model."
            + did_you_mean(name, models)
            for name in sorted({keys[1] for keys in tables if keys[0] == "model"} - set(models))
        ]


def load_settings(folder: Path, options: Mapping[str, object] | None = None) -> Settings:
    """Read the pyproject.toml nearest to `folder`. Options that are None were not given."""
    settings = Settings()
    projects = (parent / "pyproject.toml" for parent in (folder, *folder.parents))
    if project := next((file for file in projects if file.is_file()), None):
        table = {"results": settings.results, **_ampcheck_table(project)}
        settings = _updated(settings, table, project.parent, f"{project} [tool.ampcheck]")
    given = {key: value for key, value in (options or {}).items() if value is not None}
    settings = _updated(settings, given, Path(), "the command line")
    if is_path(given.get("tolerances")):
        settings = replace(settings, tolerances_file=Path(str(given["tolerances"])))
    if not settings.data and (settings.tokenizer or settings.data_dtype):
        raise UsageError("tokenizer and data_dtype describe a data file: give one, with --data.")
    return settings


def _ampcheck_table(project: Path) -> dict[str, object]:
    """Return [tool.ampcheck]. A misspelled table is an error, since it would be ignored."""
    document = read_toml(project)
    entries: dict[tuple[str, ...], object] = {(key,): value for key, value in document.items()}
    for key, value in document.items():
        if key.lower() in ("tool", "tools") and isinstance(value, dict):
            entries |= {(key, name): table for name, table in value.items()}
    for keys, value in entries.items():
        is_meant = re.sub("[-_ ]", "", keys[-1].lower()) == "ampcheck"
        if is_meant and (keys != ("tool", "ampcheck") or not isinstance(value, dict)):
            raise UsageError(f"{project}: {'.'.join(keys)} must be the table [tool.ampcheck].")
    table = entries.get(("tool", "ampcheck"))
    return table if isinstance(table, dict) else {}


def _updated(settings: Settings, values: Mapping[str, object], base: Path, origin: str) -> Settings:
    """Apply `values`. Their paths are relative to `base`, and errors name their `origin`."""
    updated = replace(settings, chosen=settings.chosen.union(values))
    for key, given in values.items():
        value = _validated(key, given, origin)
        if key in _PATHS and is_path(value):
            value = base / os.path.expanduser(str(value))
        if key == "tolerances" and isinstance(value, dict):
            value = settings.tolerances.overridden(value, origin)
        elif key == "tolerances" and isinstance(value, Path):
            value = settings.tolerances.overridden(read_toml(value), str(value))
        vars(updated)[key] = tuple(value) if isinstance(value, list) else value
    return updated


def _validated(key: str, value: object, origin: str) -> object:
    if key not in OPTIONS:
        hint = did_you_mean(key, OPTIONS) or f" The keys are {', '.join(OPTIONS)}."
        raise UsageError(f"{origin}: {key} is not a setting.{hint}")
    expected = OPTIONS[key].type
    is_choice = "choices" in expected.argparse_keywords
    if is_choice and isinstance(value, str):
        value = value.lower()
    if key == "fixed_bugs" and isinstance(value, str):
        value = value.replace(",", " ").split()
    if not expected.accepts(value):
        is_quoted = isinstance(value, str) and re.fullmatch("[0-9.]+|true|false", value)
        hint = ", without quotes" if is_quoted and not is_choice else ""
        raise UsageError(f"{origin}: {key}={value!r} must be {expected.description}{hint}.")
    return value
