"""Small edits to Paddle's Python functions, made in one process's memory: faults and fixes.

Patches are data in patches/*.toml, and docs/faults.md has the format. Only `apply` imports Paddle.
"""

import ast
import difflib
import functools
import gc
import importlib
import importlib.util
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import CodeType, FunctionType

from ampcheck.errors import SetupError, UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FOLDER = Path(__file__).parent
FORMAT_VERSION = 1
_GAP = r"(?:\s|#[^\n]*\n)*"

_parse = functools.lru_cache(maxsize=32)(ast.parse)
_applied: dict[str, "Patch"] = {}


class NotApplicable(SetupError):
    """The installed Paddle's source is not what the patch was written for."""


@dataclass(frozen=True)
class Edit:
    module: str
    function: str
    """Dotted, through classes and enclosing functions."""
    old: str
    new: str


@dataclass(frozen=True)
class Patch:
    name: str
    title: str
    edits: tuple[Edit, ...]
    is_fault: bool = False
    area: str = ""
    cases: tuple[str, ...] = ()
    """The cases that should catch the fault, or that the fix should turn green."""


@functools.cache
def catalogue(folder: Path = FOLDER) -> dict[str, Patch]:
    patches: dict[str, Patch] = {}
    for file in sorted(folder.glob("*.toml")):
        for patch in _read(file):
            if patches.setdefault(patch.name, patch) is not patch:
                raise UsageError(f"{file} names a second patch {patch.name!r}. Rename it.")
    return patches


def lookup(name: str) -> Patch:
    """A name of the catalogue, or FILE.toml:NAME for a patch of the user's own."""
    file = name.rpartition(":")[0]
    patches = own_patches(file) if file else catalogue()
    if name in patches:
        return patches[name]
    nearest = difflib.get_close_matches(name, patches, 1, 0.4)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    raise UsageError(f"There is no patch {name!r}. {hint}They are listed in {file or FOLDER}.")


def own_patches(file: str) -> dict[str, Patch]:
    patches = (replace(patch, name=f"{file}:{patch.name}") for patch in _read(Path(file)))
    return {patch.name: patch for patch in patches}


def check_names(names: Iterable[str]) -> None:
    """Raise unless each name is a patch, and all of them fit the installed Paddle together."""
    edited_sources([lookup(name) for name in dict.fromkeys(names)])


def apply(names: Iterable[str]) -> None:
    apply_patches(lookup(name) for name in names)


def apply_patches(patches: Iterable[Patch]) -> None:
    """Swap the code inside the live functions, so decorators and from-imports see the change."""
    fresh = {patch.name: patch for patch in patches if patch.name not in _applied}
    edits = [edit for patch in fresh.values() for edit in patch.edits]
    modules = {edit.module for edit in edits}
    sources = edited_sources({**_applied, **fresh}.values())
    for module in sorted(modules):
        _swap_code(module, sources[module], {e.function for e in edits if e.module == module})
    _applied.update(fresh)


def edited_sources(patches: Iterable[Patch]) -> dict[str, str]:
    """The new text of each module that the patches touch."""
    sources: dict[str, str] = {}
    for patch in patches:
        for edit in patch.edits:
            try:
                source = sources.get(edit.module) or _read_module(edit.module)
                sources[edit.module] = _edited(source, edit)
            except NotApplicable as reason:
                raise NotApplicable(
                    f"Patch {patch.name} no longer applies: {reason}. Update it, or remove it."
                ) from None
    return sources


def _read(file: Path) -> Iterator[Patch]:
    try:
        tables = tomllib.loads(file.read_text(encoding="utf-8"))
        if tables.pop("version", None) != FORMAT_VERSION:
            raise ValueError(f"it must begin with `version = {FORMAT_VERSION}`")
        for name, table in tables.items():
            fields = dict(table)
            if "edits" not in fields:
                fields["edits"] = [{key: fields.pop(key) for key in Edit.__annotations__}]
            fields["edits"] = tuple(Edit(**edit) for edit in fields["edits"])
            fields["cases"] = tuple(fields.get("cases", ()))
            texts = [text for edit in fields["edits"] for text in vars(edit).values()]
            if not all(isinstance(text, str) for text in [*texts, *fields["cases"]]):
                raise ValueError(f"the edits and cases of {name} must be strings")
            yield Patch(name, is_fault=file.name != "fixes.toml", **fields)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}. Check the path.") from None
    except (KeyError, TypeError, ValueError) as error:
        problem = f"a patch lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"{file}: {problem}. docs/faults.md has the format.") from None


def _read_module(module: str) -> str:
    package, *parts = module.split(".")
    spec = importlib.util.find_spec(package)
    if spec and spec.origin:
        stem = Path(spec.origin).parent.joinpath(*parts)
        for file in (stem / "__init__.py", stem.with_suffix(".py")):
            if file.is_file():
                return file.read_text(encoding="utf-8")
    raise NotApplicable(f"there is no module {module}")


def _edited(source: str, edit: Edit) -> str:
    lines = source.split("\n")
    pattern = _pattern(edit.old)
    matches = []
    for function in _definitions(_parse(source), edit.function.split(".")):
        # Defaults and decorators ran at import, so an edit to them would have no effect.
        body = function.body[1:] if ast.get_docstring(function) else function.body
        if body:
            start, end = (
                sum(len(line) + 1 for line in lines[:count])
                for count in (body[0].lineno - 1, function.end_lineno)
            )
            found = pattern.finditer(source, start, end)
            matches += [match for match in found if "#" not in _line_before(match)]
    if len(matches) != 1:
        raise NotApplicable(
            f"{edit.old.strip()!r} stands {len(matches)} times in {edit.module}.{edit.function}"
        )
    before, after = source[: matches[0].start()], source[matches[0].end() :]
    line = _line_before(matches[0])
    indent = line[: len(line) - len(line.lstrip())]
    return before + textwrap.indent(textwrap.dedent(edit.new), indent).strip() + after


def _line_before(match: re.Match[str]) -> str:
    return match.string[: match.start()].rpartition("\n")[2]


def _pattern(old: str) -> re.Pattern[str]:
    """Matches the same tokens however a formatter has wrapped, quoted or commented them."""

    def token(text: str) -> str:
        if text in "'\"":
            return "['\"]"
        if text in ")]}":
            return f"(?:,{_GAP})?{re.escape(text)}"
        return rf"\b{text}\b" if re.match(r"\w", text) else re.escape(text)

    return re.compile(_GAP.join(map(token, re.findall(r"\w+|\S", old))))


def _definitions(scope: ast.AST, path: list[str]) -> Iterator[ast.FunctionDef]:
    for node in ast.iter_child_nodes(scope):
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            if not isinstance(node, ast.expr):
                yield from _definitions(node, path)
        elif node.name == path[0]:
            if path[1:]:
                yield from _definitions(node, path[1:])
            elif isinstance(node, ast.FunctionDef):
                yield node


def _swap_code(name: str, source: str, functions: set[str]) -> None:
    module = importlib.import_module(name)
    file = str(module.__file__)
    new = dict(_code_objects(compile(source, file, "exec", dont_inherit=True)))
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()  # The collector does not search frozen objects.
    live = [held for held in gc.get_referrers(vars(module)) if isinstance(held, FunctionType)]
    if was_frozen:
        gc.freeze()
    places = _places(name)
    for target in functions:
        # A nested function is reached through whatever encloses it, unless it already exists.
        swaps = [
            (function, new[place])
            for function in live
            if (place := places.get((function.__code__.co_name, _first_line(function))))
            and f"{target}.".startswith(f"{place[0]}.")
            and function.__code__.co_filename == file
        ]
        if not swaps:
            raise NotApplicable(f"The patch of {name}.{target} no longer applies: it is unused.")
        for function, code in swaps:
            if code.co_freevars != function.__code__.co_freevars:
                raise NotApplicable(
                    f"The patch of {name}.{target} cannot be applied: it changes the function's "
                    f"closure from {function.__code__.co_freevars} to {code.co_freevars}."
                )
            function.__dict__.setdefault("_unpatched_line", function.__code__.co_firstlineno)
            function.__code__ = code


def _first_line(function: FunctionType) -> int:
    return int(vars(function).get("_unpatched_line", function.__code__.co_firstlineno))


def _places(module: str) -> dict[tuple[str, int], tuple[str, int]]:
    """Each installed function's place, by its name and first line."""
    installed = sys.modules[module].__loader__.get_code(module)  # type: ignore[union-attr]
    return {(code.co_name, code.co_firstlineno): place for place, code in _code_objects(installed)}


def _code_objects(scope: CodeType, prefix: str = "") -> Iterator[tuple[tuple[str, int], CodeType]]:
    """With its place: the dotted name and a count, since a getter and its setter share a name."""
    names = []
    for code in scope.co_consts:
        if isinstance(code, CodeType):
            names.append(code.co_name)
            yield (prefix + code.co_name, names.count(code.co_name)), code
            yield from _code_objects(code, f"{prefix}{code.co_name}.")
