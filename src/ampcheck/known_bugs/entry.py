"""What the registry says about one bug: the versions, the cases, and the findings."""

import re
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from ampcheck.cases.case import Case
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.patches import patching

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SEVERITIES = {
    "wrong-result": "wrong result in silence",
    "crash": "crash or hang",
    "slower": "slower",
    "limitation": "limitation",
}
"""From the worst down, with their words for a reader."""


@dataclass(frozen=True)
class Sign:
    """One way in which a bug shows."""

    hits: Callable[[Case], bool]
    symptom: str
    """A pattern for the start of the finding that the bug explains, as the finding prints."""
    aftermath: Collection[str] = ()
    """Codes of findings that follow from the symptom, at its step or later."""
    is_certain: bool = True
    """Every case that it hits shows it, so a case that does not is news."""
    after_steps: int = 0
    """A run no longer than this need not show it."""
    where: Callable[[Finding, Verdict], bool] | None = None
    """What a pattern cannot say about the symptom."""

    @property
    def spoils_the_run(self) -> bool:
        """Other faults could hide behind it."""
        return bool(self.aftermath) or "run/" in self.symptom

    def explained(self, verdict: Verdict) -> list[Finding]:
        """The symptoms and their aftermath. Without a symptom there is no aftermath."""
        symptoms = [
            finding
            for finding in verdict.findings
            if re.match(self.symptom, str(finding), re.DOTALL)
            and (self.where is None or self.where(finding, verdict))
        ]
        if not symptoms:
            return []
        start = min(finding.step or 0 for finding in symptoms)
        later = [finding for finding in verdict.findings if (finding.step or 0) >= start]
        return symptoms + [finding for finding in later if finding.code in self.aftermath]


@dataclass(frozen=True)
class KnownBug:
    """A table of an area's TOML file. Its texts are Markdown."""

    id: str
    """Also names its patch, its reproducer and its section of docs/paddle-bugs.md."""
    title: str
    severity: str
    """A key of SEVERITIES."""
    versions: str
    """Close the range when Paddle fixes it. A development build counts as the newest."""
    effect: str
    workaround: str
    cause: str
    fix: str
    """What Paddle should change."""
    device: str = ""
    """How a GPU may differ from CPU ranks."""
    case: str = ""
    """One that shows the bug, and passes with the fixes of the bugs that it meets."""
    area: str = ""
    signs: tuple[Sign, ...] = ()
    """Empty if no case reaches it: then only its reproducer shows it."""

    @property
    def has_fix(self) -> bool:
        return self.id in patching.catalogue()

    def is_in(self, version: str) -> bool:
        try:
            release = Version(version).base_version
        except InvalidVersion:
            release = "0.0.0"
        # A build from source calls itself 0.0.0.
        return ("999" if release == "0.0.0" else release) in SpecifierSet(self.versions)


def read_area(module: ModuleType) -> list[KnownBug]:
    """The entries in the TOML file beside `module`, with the module's SIGNS."""
    tables = tomllib.loads(Path(str(module.__file__)).with_suffix(".toml").read_text())
    area = tables.pop("area")
    texts = {
        name: {key: " ".join(text.split()) for key, text in table.items()}
        for name, table in tables.items()
    }
    signs = dict.fromkeys(texts, ()) | module.SIGNS
    return [KnownBug(name, **texts[name], area=area, signs=signs[name]) for name in signs]
