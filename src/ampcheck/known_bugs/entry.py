"""What the registry says about one bug."""

from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from ampcheck.files import read_toml
from ampcheck.known_bugs.signs import Sign
from ampcheck.patches import patching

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
    tables = read_toml(Path(str(module.__file__)).with_suffix(".toml"))
    area = tables.pop("area")
    texts = {
        name: {key: " ".join(text.split()) for key, text in table.items()}
        for name, table in tables.items()
    }
    signs = dict.fromkeys(texts, ()) | module.SIGNS
    return [KnownBug(name, **texts[name], area=area, signs=signs[name]) for name in signs]
