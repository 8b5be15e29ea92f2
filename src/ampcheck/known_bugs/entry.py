"""What the registry says about one bug."""

import functools
import importlib.metadata
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from ampcheck.files import read_toml
from ampcheck.known_bugs.signs import Sign
from ampcheck.patches import patching

RELEASES = ("3.2.0", "3.2.1", "3.2.2", "3.3.0", "3.3.1")
"""Those on which the entries' versions were measured."""
SEVERITIES = {
    "wrong-result": "wrong result in silence",
    "crash": "crash or hang",
    "slower": "slower",
    "limitation": "limitation",
}
"""From the worst down, with their words for a reader."""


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
    needs: str = ""
    """Another package without which the bug does not show, such as "numpy>=2.4"."""
    case: str = ""
    """The one case that keeps the bug in the pr tier. With the fix, it passes."""
    area: str = ""
    signs: tuple[Sign, ...] = ()
    """Empty if no case reaches it: then only its reproducer shows it."""

    @property
    def has_fix(self) -> bool:
        return self.id in patching.catalogue()

    def is_in(self, version: str) -> bool:
        return is_within(version, self.versions)

    def shows_in(self, version: str) -> bool:
        """With the packages that are installed here."""
        return self.is_in(version) and (not self.needs or is_installed(self.needs))


@functools.cache
def is_within(version: str, versions: str) -> bool:
    try:
        release = Version(version).base_version
    except InvalidVersion:
        release = "0.0.0"
    # A build from source calls itself 0.0.0.
    return ("999" if release == "0.0.0" else release) in SpecifierSet(versions)


@functools.cache
def is_installed(requirement: str) -> bool:
    wanted = Requirement(requirement)
    found = importlib.metadata.distributions(name=wanted.name)
    return any(Version(one.version).base_version in wanted.specifier for one in list(found)[:1])


def read_area(module: ModuleType) -> list[KnownBug]:
    """The entries in the TOML file beside `module`, with the module's SIGNS."""
    tables = read_toml(Path(str(module.__file__)).with_suffix(".toml"))
    area = tables.pop("area")
    texts = {
        name: {key: " ".join(text.split()) for key, text in table.items()}
        for name, table in tables.items()
    }
    signs = dict.fromkeys(texts, ()) | module.SIGNS
    return [KnownBug(name, **texts[name], area=area, signs=signs[name]) for name in signs]
