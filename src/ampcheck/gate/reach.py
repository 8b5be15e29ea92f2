"""Finds the lines of the old file that a test must run to be affected by a change."""

import ast
import difflib
import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType

from ampcheck.patches.patching import code_objects

_BLOCKS = ("body", "handlers", "orelse", "finalbody")
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Definition = _Function | ast.ClassDef
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(frozen=True)
class ChangedRegion:
    """One edit. A test that it affects runs at least one of `lines` in the old file."""

    path: str
    lines: range
    function: range | None
    """The lines of the enclosing function, or None if the edit may affect any test."""


class _Module:
    """A file's syntax and its bytecode. Only the bytecode says which lines a tracer can see."""

    def __init__(self, path: str, text: bytes) -> None:
        self.tree = ast.parse(text, path)
        whole = compile(self.tree, path, "exec", dont_inherit=True)
        inner = [code for _, code in code_objects(whole)]
        self._scopes = {(code.co_name, code.co_firstlineno): code for code in inner}
        self.traced = _lines_of([whole, *inner])
        named = [code for code in inner if code.co_name.isidentifier()]
        functions = [code for code in named if code.co_flags & inspect.CO_OPTIMIZED]
        self.in_functions = _lines_of(functions) & ~_lines_of({whole, *named}.difference(functions))

    def code_of(self, definition: _Definition) -> CodeType | None:
        """Return a definition's code, or None if the compiler dropped it as unreachable."""
        return self._scopes.get((definition.name, _span(definition).start))


def changed_regions(path: str, old: bytes | None, new: bytes | None) -> list[ChangedRegion]:
    """Return the edits from `old` to `new`, ignoring comments, docstrings and formatting."""
    whole_file = [ChangedRegion(path, range(1, (old or b"").count(b"\n") + 2), None)]
    if old is None or new is None:
        return whole_file
    try:
        modules = _Module(path, old), _Module(path, new)
    except (SyntaxError, ValueError):
        return whole_file
    return [
        ChangedRegion(path, *edit)
        for edit in _edits(modules, modules[0].tree, modules[1].tree, None)
    ]


def lines_to_test(path: str, old: bytes | None, new: bytes) -> dict[str, int]:
    """Return the edited lines of each changed function. A test must run one line of each.

    The key is "" if no function changed. Importing a `def` says nothing about its body.
    """
    module, edited = _Module(path, new), 0
    for region in changed_regions(path, new, old):
        edited |= mask(region.lines)
    try:
        unchanged = {ast.dump(node) for node in _functions(ast.parse(old or b""))}
    except (SyntaxError, ValueError):
        unchanged = set()
    by_function = {}
    for node in _functions(module.tree):
        if ast.dump(node) not in unchanged and (code := module.code_of(node)):
            body = _lines_of([code]) & module.in_functions & ~(1 << code.co_firstlineno)
            if edited & body:
                by_function[f"{node.name} (line {node.lineno})"] = edited & body
    return by_function or {"": edited & module.in_functions or edited & module.traced}


def _functions(tree: ast.AST) -> list[_Function]:
    return [node for node in ast.walk(tree) if isinstance(node, _Function)]


def mask(lines: range) -> int:
    """Return the number whose bit N is set for each line N."""
    return (1 << len(lines)) - 1 << lines.start


def _edits(
    modules: tuple[_Module, _Module], old: ast.AST, new: ast.AST, function: range | None
) -> Iterator[tuple[range, range | None]]:
    """Yield (lines, enclosing function) for each edit between nodes with equal headers."""
    around = [_span(old)]
    if isinstance(old, _Function):
        function = range(_span(old.body[0]).start, _span(old).stop)
        around.insert(0, function)

    def traced(*choices: range) -> range:
        """Return the first range with bytecode. A statement such as `global x` has none."""
        return next((lines for lines in choices if mask(lines) & modules[0].traced), choices[-1])

    if function and isinstance(old, _Definition) and isinstance(new, _Definition):
        code, new_code = modules[0].code_of(old), modules[1].code_of(new)
        if code and new_code and _changes_whole_scope(code, new_code):
            # Calling a generator runs none of its lines, so its callers are not known.
            ends_generator = code.co_flags & ~new_code.co_flags & _RESUMABLE
            yield traced(*around), None if ends_generator else function
    for block in _BLOCKS:
        before, after = _statements(old, block), _statements(new, block)
        matcher = difflib.SequenceMatcher(None, _headers(before), _headers(after), autojunk=False)
        for kind, start, stop, new_start, new_stop in matcher.get_opcodes():
            if kind == "equal":
                for pair in zip(before[start:stop], after[new_start:new_stop], strict=True):
                    yield from _edits(modules, pair[0], pair[1], function)
            elif block == "handlers" or not before:  # what reaches a new branch is not known
                yield traced(*around), function
            elif kind == "insert" and function is None:
                line = _span(before[max(start - 1, 0)]).start
                yield range(line, line + 1), None
            else:
                # New statements are reached from the one before them, or at the block's start.
                reached = before[start:stop] or [before[max(start - 1, 0)]]
                lines = range(_span(reached[0]).start, _span(reached[-1]).stop)
                yield traced(lines, *around), function


def _statements(node: ast.AST, block: str) -> list[ast.AST]:
    return [
        statement
        for statement in getattr(node, block, ())
        if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))
    ]


def _headers(statements: Sequence[ast.AST]) -> list[str]:
    """Return a comparable text for each statement, without its nested blocks."""

    def dump(value: object) -> object:
        if isinstance(value, list):
            return [dump(item) for item in value]
        return ast.dump(value) if isinstance(value, ast.AST) else value

    return [
        repr((type(node), [dump(v) for name, v in ast.iter_fields(node) if name not in _BLOCKS]))
        for node in statements
    ]


def _span(node: ast.AST) -> range:
    first = min(getattr(part, "lineno", 1) for part in (node, *getattr(node, "decorator_list", ())))
    return range(first, getattr(node, "end_lineno", 0) + 1)


def _lines_of(codes: Iterable[CodeType]) -> int:
    return sum({1 << line for code in codes for *_, line in code.co_lines() if line})


def _changes_whole_scope(old: CodeType, new: CodeType) -> bool:
    """Whether a `yield`, `global` or new local differs: it acts even if its line never runs."""
    moved = (_locals(old) ^ _locals(new)) | (set(old.co_freevars) ^ set(new.co_freevars))
    return bool((old.co_flags ^ new.co_flags) & _RESUMABLE or moved & _names(old) & _names(new))


def _locals(code: CodeType) -> set[str]:
    return {*code.co_varnames, *code.co_cellvars}


def _names(scope: CodeType) -> set[str]:
    codes = [scope, *(code for _, code in code_objects(scope))]
    return {name for code in codes for name in (*code.co_names, *code.co_freevars, *_locals(code))}
