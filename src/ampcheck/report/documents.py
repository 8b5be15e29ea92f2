"""Versioned, strict JSON documents, read into dataclasses with every type checked."""

import dataclasses
import json
import operator
from pathlib import Path
from typing import TypeVar

import msgspec

from ampcheck.errors import UsageError
from ampcheck.files import read_bytes

VERSION = 1
_NON_FINITE = {"NaN": "nan", "Infinity": "inf", "-Infinity": "-inf"}

T = TypeVar("T")


def to_json(value: object) -> object:
    """Return plain data for `json.dumps`. Non-finite numbers, which JSON lacks, become strings."""
    return json.loads(json.dumps(value, default=_plain), parse_constant=_NON_FINITE.get)


def _plain(value: object) -> object:
    """Convert dataclasses, and NumPy's numbers and arrays."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return operator.methodcaller("tolist")(value)


def from_json(shape: type[T], value: object) -> T:
    """The inverse of `to_json`. Unknown keys are ignored."""
    return msgspec.convert(value, shape, strict=False)  # so that "nan" is a number


def dump_document(kind: str, content: object, **derived: str) -> str:
    header = {"format": f"ampcheck-{kind}", "version": VERSION, **derived}
    return json.dumps(to_json(header | vars(content)), separators=(",", ":")) + "\n"


def read_document(path: Path, kind: str, shape: type[T]) -> T:
    """Read a file of the format `ampcheck-KIND`, or raise a UsageError that says why not.

    A derived value in the file, such as a run's "status", must equal the property of its name.
    """
    content = read_bytes(path)
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{path} is damaged or is not JSON ({error}). Make it again, or leave it out."
        ) from error
    found = document.get("format") if isinstance(document, dict) else None
    if found != f"ampcheck-{kind}":
        raise UsageError(
            f'{path} is the wrong kind of file: its "format" is {json.dumps(found)[:60]}. '
            f'Give one whose format is "ampcheck-{kind}".'
        )
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this ampcheck reads version {VERSION}. "
            "Upgrade ampcheck."
        )
    try:
        if version != VERSION:
            raise ValueError(f'its "version" is {json.dumps(version)[:60]}')
        value = from_json(shape, document)
        for key, stored in document.items():
            if isinstance(getattr(shape, key, None), property) and stored != getattr(value, key):
                raise ValueError(
                    f'its "{key}" is {json.dumps(stored)[:60]}, and its content gives '
                    f"{json.dumps(getattr(value, key))}"
                )
    except (msgspec.ValidationError, ValueError) as error:
        raise UsageError(f"{path} is damaged: {error}. Make it again, or leave it out.") from error
    return value
