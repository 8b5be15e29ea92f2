"""Adapts the suite's fixes to a change that renames or moves the code that they edit.

Otherwise a refactor would be tested without the fix, and compared with a base that has it.
"""

import ast
import difflib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace

from ampcheck.gate.trees import Tree
from ampcheck.patches import patching
from ampcheck.patches.patching import Edit

_Names = Sequence[str]
"""Identifiers in the order of the source. Attribute names begin with a dot."""

# Skips quoted words, and keyword arguments, whose names belong to the function that is called.
_NAME = re.compile(r"""(?<![\w'"])\w+\b(?!=[^=])|\.\w+""")


def adapted_fixes(old: Tree, new: Tree) -> dict[str, list[Edit]]:
    """Return the adapted edits of each fix that the change from `old` to `new` affects.

    The list is empty for a fix that cannot be adapted.
    """
    fixes = {}
    for name, patch in patching.catalogue().items():
        if not patch.is_fault:
            texts = [(_source(old, edit), _source(new, edit)) for edit in patch.edits]
            edits = [
                adapted_edit(edit, *pair) for edit, pair in zip(patch.edits, texts, strict=True)
            ]
            if edits != list(patch.edits):
                fixes[name] = [] if None in edits else list(filter(None, edits))
    return fixes


def adapted_edit(edit: Edit, old: str, new: str) -> Edit | None:
    """Rewrite an edit with the new module's names. Return None if it fits nowhere."""
    if old == new:
        return edit
    old_functions, new_functions, in_module = _compare_modules(old, new)
    path = next((path for path in old_functions if fnmatchcase(path, edit.function)), None)
    if path is None:
        return edit
    names = _names(old_functions[path])

    def similarity(other: str) -> tuple[bool, float]:
        matcher = difflib.SequenceMatcher(None, names, _names(new_functions[other]))
        return other == path, matcher.ratio()

    candidates = [other for other in new_functions if other == path or other not in old_functions]
    for other in sorted(candidates, key=similarity, reverse=True):
        in_function = _renames(names, _names(new_functions[other]))
        # An attribute that only this function stops using was replaced, not renamed.
        renames = in_module | {a: b for a, b in in_function.items() if not a.startswith(".")}
        moved = replace(edit, old=_renamed(edit.old, renames), new=_renamed(edit.new, renames))
        moved = moved if other == path else replace(moved, function=other)
        needed = _variables(old_functions[path]).intersection(_NAME.findall(moved.new))
        # An edit to the output of an earlier edit matches neither the old text nor the new.
        fits = patching.fits(moved, new) or not patching.fits(edit, old)
        if fits and needed <= set(_names(new_functions[other])):
            return moved
    return None


def _source(tree: Tree, edit: Edit) -> str:
    stem = edit.module.removeprefix("paddle.").replace(".", "/")
    return (tree.read(f"{stem}/__init__.py") or tree.read(f"{stem}.py") or b"").decode()


@functools.lru_cache(maxsize=32)
def _compare_modules(
    old: str, new: str
) -> tuple[dict[str, ast.AST], dict[str, ast.AST], dict[str, str]]:
    """Return each module's functions by dotted name, and the module-wide renames."""
    before, after = ast.parse(old), ast.parse(new)
    renames = _renames(_names(before), _names(after))
    return dict(_functions(before)), dict(_functions(after)), renames


def _functions(scope: ast.AST, prefix: str = "") -> Iterator[tuple[str, ast.AST]]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node
        name = f"{node.name}." if isinstance(node, ast.FunctionDef | ast.ClassDef) else ""
        yield from _functions(node, prefix + name)


def _names(node: ast.AST) -> list[str]:
    names = [name for child in ast.iter_child_nodes(node) for name in _names(child)]
    match node:
        case ast.Attribute(attr=name):
            names.append(f".{name}")
        case ast.Name(id=name) | ast.arg(arg=name) | ast.FunctionDef(name=name):
            names.append(name)
    return names


def _variables(function: ast.AST) -> set[str]:
    nodes = list(ast.walk(function))
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return stored | {node.arg for node in nodes if isinstance(node, ast.arg)}


def _renames(old: _Names, new: _Names) -> dict[str, str]:
    """Map each name that has disappeared to the new name at the same position."""
    gone, added = set(old) - set(new), set(new) - set(old)
    opcodes = difflib.SequenceMatcher(None, old, new).get_opcodes() if gone and added else []
    return {
        before: after
        for _, start, stop, new_start, new_stop in opcodes
        for before, after in zip(
            filter(gone.__contains__, old[start:stop]),
            filter(added.__contains__, new[new_start:new_stop]),
            strict=False,
        )
        if stop - start == new_stop - new_start and (before[0] == ".") == (after[0] == ".")
    }


def _renamed(text: str, renames: Mapping[str, str]) -> str:
    return _NAME.sub(lambda match: renames.get(match[0], match[0]), text)
