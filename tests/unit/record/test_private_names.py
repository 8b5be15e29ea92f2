"""Only paddle_internals, and cpu_half below it, know Paddle's private names."""

import ast
from pathlib import Path

import pytest

import ampcheck

SOURCE = Path(ampcheck.__file__).parent
STANDARD = {"self", "cls", "os", "sys", "atexit", "threading", "super()"}
"""Whose underscored attributes are not Paddle's."""
NAMED_TUPLE_METHODS = {"_replace", "_asdict", "_fields"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE_METHODS


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if (is_private(node.attr) and owner not in STANDARD) or (
                owner == "paddle" and node.attr == "base"
            ):
                yield ast.unparse(node)
        elif isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "paddle":
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
            yield from (name for name in names if is_private(name) or name == "base")
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            yield from filter(is_private, [ast.unparse(node.args[1]).lstrip("f").strip("'")])


def test_no_other_module_uses_one():
    found = {
        str(path.relative_to(SOURCE)): names
        for path in SOURCE.rglob("*.py")
        if path.relative_to(SOURCE).parts[0] not in ("cpu_half", "paddle_internals")
        and (names := list(private_names(path.read_text())))
    }
    assert found == {}


@pytest.mark.parametrize(
    "line",
    [
        "self.optimizer._master_weights",
        "paddle.base.core.Place()",
        "from paddle import _C_ops",
        "from paddle.base import core",
        "getattr(optimizer, '_inner_opt', None)",
    ],
)
def test_each_way_of_using_one_is_found(line):
    assert list(private_names(line))
