"""Makes mutants: copies of a Python file with one small edit inside a function."""

import ast
import copy
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

_PAIRS: list[tuple[type[ast.AST], type[ast.AST]]] = [
    (ast.Eq, ast.NotEq), (ast.Lt, ast.LtE), (ast.Gt, ast.GtE), (ast.Is, ast.IsNot),
    (ast.In, ast.NotIn), (ast.And, ast.Or), (ast.Add, ast.Sub), (ast.Mult, ast.Div),
]  # fmt: skip
_OPPOSITES = {**dict(_PAIRS), **{second: first for first, second in _PAIRS}, ast.FloorDiv: ast.Mult}
_MESSAGES = re.compile(r"(print|warnings\.warn|(\w+\.)*_?(logger|logging)\.\w+)$")
_CHARACTERS_SHOWN = 60


@dataclass(frozen=True)
class Mutant:
    path: str
    function: str
    """Dotted through classes and enclosing functions."""
    line: int
    start: int
    stop: int
    """The bytes from `start` to `stop` are replaced by `new`."""
    new: str
    original: bytes = field(repr=False, compare=False)

    @property
    def text(self) -> bytes:
        return self.original[: self.start] + self.new.encode() + self.original[self.stop :]

    @property
    def edit(self) -> str:
        sides = (self.original[self.start : self.stop].decode(), self.new)
        old, new = (" ".join(side.split()) for side in sides)
        if max(len(old), len(new)) > _CHARACTERS_SHOWN:
            old, new = (f"{side[:_CHARACTERS_SHOWN]}..." for side in (old, new))
        return f"{old} -> {new}"


def mutants_of(path: str, text: bytes) -> Iterator[Mutant]:
    """Yield every mutant, apart from those that would only change a message or an annotation."""
    starts = [0, 0, *itertools.accumulate(map(len, text.splitlines(keepends=True)))]
    for function, node in _nodes_in_functions(ast.parse(text, path), (), False):
        for old, new in _edits(node):
            start = starts[old.lineno] + old.col_offset
            stop = starts[old.end_lineno or 0] + (old.end_col_offset or 0)
            yield Mutant(path, function, old.lineno, start, stop, new, text)


def _nodes_in_functions(
    node: ast.AST, names: tuple[str, ...], is_inside: bool
) -> Iterator[tuple[str, ast.AST]]:
    is_message = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    if isinstance(node, ast.Raise | ast.Assert | ast.JoinedStr | ast.pattern) or (
        is_message and _MESSAGES.match(ast.unparse(node).partition("(")[0])
    ):
        return
    children: Sequence[ast.AST] = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        names, children = (*names, node.name), node.body
        is_inside |= not isinstance(node, ast.ClassDef)
    elif is_inside:
        yield ".".join(names), node
    for child in children:
        if child is not getattr(node, "annotation", None):
            yield from _nodes_in_functions(child, names, is_inside)


def _edits(node: ast.AST) -> Iterator[tuple[ast.expr | ast.stmt, str]]:
    """Yield a node to replace, and the source that replaces it."""
    match node:
        case ast.If(test=test) | ast.IfExp(test=test) if not isinstance(test, ast.Compare):
            yield test, f"(not ({ast.unparse(test)}))"
        case ast.Compare(ops=[first, *rest]):
            yield node, _with(node, ops=[_OPPOSITES[type(first)](), *rest])
        case ast.BoolOp(op=op) | ast.BinOp(op=op) if type(op) in _OPPOSITES:
            yield node, _with(node, op=_OPPOSITES[type(op)]())
        case ast.Constant(value=bool(value)):
            yield node, str(not value)
        case ast.Constant(value=int(number) | float(number)):
            yield node, f"({number + 1})"
        case ast.Call(keywords=[*others, last]) if last.arg != "name":
            yield node, _with(node, keywords=others)
        case (
            ast.Expr(value=ast.Call())
            | ast.Assign(targets=[ast.Attribute() | ast.Subscript()])
            | ast.AugAssign()
            | ast.Continue()
            | ast.Break()
        ):
            yield node, "pass"


def _with(node: ast.expr, **fields: object) -> str:
    vars(changed := copy.copy(node)).update(fields)
    return f"({ast.unparse(changed)})"
