"""Which lines of the old file a test must run for the new file to treat it differently."""

import ast
import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

_BLOCKS = ("body", "handlers", "orelse", "finalbody")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Spot:
    """One edit. Whoever reaches it runs at least one of `lines` in the old file."""

    path: str
    lines: range
    function: range | None
    """The lines of the function around it. None where the edit runs on import."""


def spots(path: str, old: bytes | None, new: bytes | None) -> list[Spot]:
    """Comments, docstrings and layout are no edit. Raises SyntaxError."""
    after = ast.parse(new or b"", path)
    if old is None or new is None:
        return [Spot(path, range(1, (old or b"").count(b"\n") + 2), None)]
    return [Spot(path, *edit) for edit in _edits(ast.parse(old, path), after, None)]


def _edits(old: Any, new: Any, function: range | None) -> Iterator[tuple[range, range | None]]:
    """Of two nodes that differ only inside their blocks."""
    if isinstance(old, _Function):
        function = range(old.body[0].lineno, _span(old).stop)
        if _changes_whole_function(old, new):
            yield function, function
    for block in _BLOCKS:
        before, after = _statements(old, block), _statements(new, block)
        matcher = difflib.SequenceMatcher(None, _heads(before), _heads(after), autojunk=False)
        for kind, start, stop, new_start, new_stop in matcher.get_opcodes():
            if kind == "equal":
                for one, other in zip(before[start:stop], after[new_start:new_stop], strict=True):
                    yield from _edits(one, other, function)
            elif block == "handlers" or not before:  # what reaches a new branch is not known
                yield _span(old), function
            else:
                # New statements are reached from the one before them, or at the block's start.
                reached = before[start:stop] or [before[max(start - 1, 0)]]
                yield range(_span(reached[0]).start, _span(reached[-1]).stop), function


def _statements(node: ast.AST, block: str) -> list[ast.AST]:
    return [
        statement
        for statement in getattr(node, block, ())
        if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))
    ]


def _heads(statements: Sequence[ast.AST]) -> list[str]:
    """Each statement without its blocks."""

    def dump(value: object) -> object:
        if isinstance(value, list):
            return [dump(item) for item in value]
        return ast.dump(value) if isinstance(value, ast.AST) else value

    return [
        repr((type(one), [dump(v) for name, v in ast.iter_fields(one) if name not in _BLOCKS]))
        for one in statements
    ]


def _span(node: Any) -> range:
    return range(getattr(node, "lineno", 1), getattr(node, "end_lineno", 0) + 1)


def _changes_whole_function(old: ast.AST, new: ast.AST) -> bool:
    """A `yield`, a `global` or a newly local name takes effect though its line never runs."""
    (old_bound, old_read, old_marks), (new_bound, new_read, new_marks) = _scope(old), _scope(new)
    return old_marks != new_marks or bool((old_bound ^ new_bound) & old_read & new_read)


def _scope(function: ast.AST) -> tuple[set[str], set[str], set[str]]:
    bound, read, marks = set[str](), set[str](), set[str]()
    for node in ast.walk(function):
        if isinstance(node, ast.Name):
            (read if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        elif isinstance(node, ast.alias):
            bound.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            marks.update(node.names)
        elif isinstance(node, ast.Yield | ast.YieldFrom):
            marks.add("yield")
    return bound, read, marks
