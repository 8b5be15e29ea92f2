"""Versioned, strict JSON documents, read into dataclasses with every type checked."""

import dataclasses
import functools
import json
import math
import numbers
import types
import typing
from pathlib import Path
from typing import Any, Literal, TypeVar

from ampcheck.errors import UsageError

VERSION = 1
_NON_FINITE = ("nan", "inf", "-inf")
_SCALARS = {str, int, float, types.NoneType}

T = TypeVar("T")


def to_json(value: Any) -> Any:
    """Plain data for `json.dumps`. JSON has no non-finite numbers, so those become strings."""
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return to_json(float(value))
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {f.name: to_json(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return [to_json(item) for item in value]


def from_json(shape: type[T], value: Any) -> T:
    """The inverse of `to_json`. Unknown keys are ignored; a ValueError names a wrong value."""
    decoded: T = _decode(shape, value, "")
    return decoded


def dump_document(kind: str, content: Any) -> str:
    document = {"format": f"ampcheck-{kind}", "version": VERSION, **to_json(content)}
    return json.dumps(document, allow_nan=False, separators=(",", ":")) + "\n"


def read_document(path: Path, kind: str, shape: type[T]) -> T:
    """Read a file of the format `ampcheck-KIND`, or raise a UsageError that says why not."""
    try:
        document = json.loads(read_bytes(path))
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
        _decode(Literal[1], version, "version")
        return from_json(shape, document)
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}. Make it again, or leave it out.") from error


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path.") from error


def _decode(shape: Any, value: Any, where: str) -> Any:
    if shape is float:
        if type(value) is float or value in _NON_FINITE:
            return float(value)
        if type(value) is int:
            return float(str(value))  # through text, a huge one is inf and no OverflowError
        raise _wrong(where, "a number", value)
    if shape in (str, int, bool):
        if type(value) is not shape:
            raise _wrong(where, f"of type {shape.__name__}", value)
        return value
    origin, arguments = typing.get_origin(shape), typing.get_args(shape)
    if origin is Literal:
        if value not in arguments:
            raise _wrong(where, " or ".join(map(json.dumps, arguments)), value)
        return value
    if origin in (types.UnionType, typing.Union):  # only `X | None` is stored
        return None if value is None else _decode(arguments[0], value, where)
    if origin in (list, tuple):
        if not isinstance(value, list):
            raise _wrong(where, "a list", value)
        if set(map(type, value)) <= {arguments[0], *typing.get_args(arguments[0])} & _SCALARS:
            return origin(value)  # a history holds millions of numbers: spare each a call
        return origin(_decode(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value))
    if not isinstance(value, dict):
        raise _wrong(where, "an object", value)
    if origin is dict:
        return {key: _decode(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    return _decode_dataclass(shape, value, where)


def _decode_dataclass(shape: Any, value: dict[str, Any], where: str) -> Any:
    decoded = {}
    for name, field_shape, required in _fields(shape):
        place = f"{where}.{name}" if where else name
        if name in value:
            decoded[name] = _decode(field_shape, value[name], place)
        elif required:
            raise ValueError(f"{place} is missing")
    return shape(**decoded)


@functools.cache
def _fields(shape: Any) -> list[tuple[str, Any, bool]]:
    hints = typing.get_type_hints(shape)
    return [
        (f.name, hints[f.name], f.default is f.default_factory is dataclasses.MISSING)
        for f in dataclasses.fields(shape)
    ]


def _wrong(where: str, expected: str, value: Any) -> ValueError:
    return ValueError(f"{where or 'it'} should be {expected}, not {json.dumps(value)[:40]}")
