"""Maps former case names, and those of PaddleNLP's CI, to current ones."""

import math
import re
from pathlib import Path

from ampcheck.cases.case import parse_case
from ampcheck.errors import UsageError
from ampcheck.files import read_toml

VERSION = 1
_BUILT_IN = Path(__file__).with_name("renames.toml")

# In PaddleNLP's scripts, half precision means O2 with master gradients, and SD means stage 2.
_PADDLENLP_WORDS = {
    "llm|auto|align|dygraph|pp|(bs|dp)[0-9]+|(sd|vpp)1": "",
    "dy2st|pir": "static",
    "(fp16|bf16)": r"\1-O2-mastergrad",
    "sd[0-9]+": "zero2",
    "vpp[0-9]+": "vpp",
}


def from_paddlenlp(name: str) -> str | None:
    """Return the case that matches a PaddleNLP name, or None if the name lacks a mode or dtype."""
    words = re.split("[-_]", name.lower())
    if "auto" not in words or {"fp32", "fp16", "bf16"}.isdisjoint(words):
        return None
    # PaddleNLP's sharding group is a second data axis. Here sharding uses the only one.
    data_axes = [word for word in words if re.fullmatch("(dp|sd)[0-9]{1,4}", word)]
    dp = math.prod(int(word[2:]) for word in data_axes)
    return _canonical("-".join([f"dp{dp}", *map(_translate, words)]))


def _translate(word: str) -> str:
    for pattern, replacement in _PADDLENLP_WORDS.items():
        if match := re.fullmatch(pattern, word):
            return match.expand(replacement)
    return word


def _canonical(name: str) -> str | None:
    try:
        return parse_case(name).name
    except UsageError:  # a user's own model, or a word that no longer exists
        return None


def _normalise(name: str) -> str:
    return from_paddlenlp(name) or _canonical(name) or name


class Renames:
    """The renamings that ship with ampcheck, and those in a user's file."""

    def __init__(self, path: Path | None = None) -> None:
        renames = _read_renames(_BUILT_IN) | (_read_renames(path) if path else {})
        pairs = ((_normalise(old), _normalise(new)) for old, new in renames.items())
        self._new_names = {old: new for old, new in pairs if old != new}
        for name in self._new_names:
            self.resolve(name)

    def resolve(self, name: str) -> str:
        """Return the current name. An unknown name is returned unchanged."""
        chain = [_normalise(name)]
        while (new := self._new_names.get(chain[-1])) is not None:
            if new in chain:
                raise UsageError(
                    f"the renamings go in a circle: {' -> '.join([*chain, new])}. "
                    "Remove the line that leads away from today's name."
                )
            chain.append(new)
        return chain[-1]


def _read_renames(path: Path) -> dict[str, str]:
    advice = 'Write `version = 1`, then `[renames]`, then lines such as "old-name" = "new-name".'
    document = read_toml(path)
    if (version := document.pop("version", VERSION)) != VERSION:
        raise UsageError(
            f"{path} has version {version!r}, and this ampcheck reads version {VERSION}. "
            "Upgrade ampcheck, or correct the version."
        )
    renames = document.pop("renames", None)
    if document or not isinstance(renames, dict):
        raise UsageError(f"{path} should hold one table, [renames]. {advice}")
    for old, new in renames.items():
        if not isinstance(new, str) or not new.strip():
            raise UsageError(f"{path} gives {new!r} as the new name of {old!r}. {advice}")
    return {old.strip(): new.strip() for old, new in renames.items()}
