"""Validates codecov.yml offline. Codecov itself falls back to its defaults on a bad file."""

import argparse
import difflib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from ampcheck.errors import UsageError

# The published schema admits any key in most places, and any text as a target.
_SCHEMA = Path(__file__).with_name("codecov.schema.yml")


def load(path: Path) -> dict[str, Any]:
    """The file's settings. Raises UsageError with a line for each mistake."""
    try:
        settings = YAML(typ="safe").load(path)
    except (OSError, YAMLError) as error:
        raise UsageError(f"cannot read {path}: {' '.join(str(error).split())}") from error
    mistakes = list(_against_schema(settings)) or list(_against_checkout(settings, path.parent))
    if mistakes:
        raise UsageError("\n".join(f"{path}: {mistake}" for mistake in mistakes))
    return dict(settings)


def _against_schema(settings: object) -> Iterator[str]:
    for error in Draft202012Validator(YAML(typ="safe").load(_SCHEMA)).iter_errors(settings):
        place = ".".join(map(str, error.absolute_path)) or "top level"
        if error.validator == "additionalProperties":
            known = list(error.schema["properties"])
            for key in error.instance.keys() - known:
                nearest = difflib.get_close_matches(str(key), known, n=1)
                fix = f"Did you mean {nearest[0]}?" if nearest else f"Known: {', '.join(known)}."
                yield f"{place}: unknown key {key}. {fix}"
        elif expected := error.schema.get("description"):
            yield f"{place}: {error.instance!r} is not {expected}"
        else:
            yield f"{place}: {error.message}"


def _against_checkout(settings: dict[str, Any], root: Path) -> Iterator[str]:
    """A path that matches nothing, or an undeclared flag, would silently measure nothing."""
    for key, values in _lists(settings):
        for value in values:
            if key == "flags" and value not in settings.get("flags", {}):
                yield f"the flag {value} is not declared under flags"
            if key == "paths" and not any(root.glob(value.lstrip("!/") or "*")):
                yield f"the path {value} matches nothing"


def _lists(node: object) -> Iterator[tuple[str, list[Any]]]:
    if isinstance(node, dict):
        for key, value in node.items():
            if isinstance(value, list):
                yield key, value
            yield from _lists(value)
    elif isinstance(node, list):
        for item in node:
            yield from _lists(item)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=Path("codecov.yml"))
    file = parser.parse_args(argv).file
    try:
        load(file)
    except UsageError as error:
        print(error, file=sys.stderr)
        return 1
    print(f"{file} is valid")
    return 0


if __name__ == "__main__":
    sys.exit(main())
