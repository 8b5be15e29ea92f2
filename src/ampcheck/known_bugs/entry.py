"""Loads a known bug from its folder."""

import functools
import importlib.metadata
import re
import shlex
from pathlib import Path
from typing import NamedTuple

import msgspec
from packaging.requirements import Requirement
from packaging.version import Version

from ampcheck.errors import UsageError
from ampcheck.files import read_toml
from ampcheck.known_bugs import observed
from ampcheck.known_bugs.ops import OpSign
from ampcheck.known_bugs.signs import Sign
from ampcheck.own_suite import known_bugs_folder
from ampcheck.paddle_versions import RELEASES, is_within

SEVERITIES = {
    "wrong-result": "wrong result in silence",
    "crash": "crash or hang",
    "slower": "slower",
    "limitation": "limitation",
}
"""The worst comes first. Each has its description for a reader."""


class WrongTrial(NamedTuple):
    """A trial of the op sweep that is recorded to meet a bug."""

    op: str
    arguments: str
    placements: str
    """Each input's and then the gradient's, with a comma between mesh axes: "S0 R =, R R Psum"."""
    precision: str
    is_uneven: bool
    fingerprint: str


class KnownBug(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The content of a bug.toml. docs/paddle-bugs.md explains the keys. Texts are Markdown."""

    id: str
    """The name of its folder, and of its fix for `--patch`."""
    title: str
    area: str
    severity: str
    versions: str
    effect: str
    workaround: str
    cause: str
    fix: str
    device: str = ""
    needs: str = ""
    case: str = ""
    when: str = ""
    calls: dict[str, str] = {}
    signs: tuple[Sign, ...] = ()
    op_signs: tuple[OpSign, ...] = ()

    def __post_init__(self) -> None:
        if self.severity not in SEVERITIES:
            raise ValueError(f"`severity` must be one of {', '.join(SEVERITIES)}")

    @property
    def folder(self) -> Path:
        return known_bugs_folder() / self.id

    @property
    def has_fix(self) -> bool:
        """Whether `patching.lookup(id)` gives a patch."""
        return (self.folder / "fix.toml").exists()

    @property
    def reproducer(self) -> Path:
        return self.folder / "reproducer.py"

    @property
    def reproducer_ranks(self) -> int:
        if not (stated := re.search(r"Run on (\d+) rank", self.reproducer.read_text("utf-8"))):
            raise UsageError(f'{self.reproducer} must say "Run on N ranks" in its docstring.')
        return int(stated[1])

    def command(self, script: str = "") -> str:
        """Return the command that runs the reproducer, or a copy of it named `script`."""
        path = shlex.quote(script or str(self.reproducer))
        return f"ampcheck launch -n {self.reproducer_ranks} {path}"

    @property
    def releases(self) -> list[str]:
        """The measured releases that have the bug."""
        return [release for release in RELEASES if self.is_in(release)]

    @property
    def setups(self) -> list[str]:
        """The conditions under which a training run can meet it, such as "scaler and pp > 1"."""
        conditions = [" ".join(sign.when.split()) for sign in self.signs if not sign.contracts]
        return list(dict.fromkeys(filter(None, [self.when, *conditions])))

    @property
    def contracts(self) -> list[str]:
        return [name for sign in self.signs for name in sign.contracts]

    @property
    def wrong_trials(self) -> list[WrongTrial]:
        trials = []
        for subject, results in observed.record_of(self.id).items():
            op, _, arguments = subject.partition("|")
            for fingerprint, variants in results.items() if op not in self.contracts else ():
                for placements, precision, *uneven in (name.split("|") for name in variants):
                    trials.append(
                        WrongTrial(op, arguments, placements, precision, bool(uneven), fingerprint)
                    )
        return trials

    def is_in(self, version: str) -> bool:
        return is_within(version, self.versions)

    def shows_in(self, version: str) -> bool:
        """Return whether it shows in this Paddle, given the other packages that are installed."""
        return self.is_in(version) and (not self.needs or is_installed(self.needs))


@functools.cache
def is_installed(requirement: str) -> bool:
    wanted = Requirement(requirement)
    found = next(iter(importlib.metadata.distributions(name=wanted.name)), None)
    return found is not None and Version(found.version).base_version in wanted.specifier


def read_bug(file: Path) -> KnownBug:
    name, fields = file.parent.name, read_toml(file)
    for key, value in fields.items():
        if isinstance(value, str):
            fields[key] = " ".join(value.split())
        elif isinstance(value, list):
            fields[key] = [
                {**sign, "bug": name} if isinstance(sign, dict) else sign for sign in value
            ]
    try:
        return msgspec.convert({**fields, "id": name}, KnownBug)
    except msgspec.ValidationError as error:
        raise UsageError(f"{file}: {error}. docs/paddle-bugs.md has the format.") from None
