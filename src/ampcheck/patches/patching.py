"""Applies faults and fixes to Paddle's Python functions, in one process's memory.

Faults are in patches/*.toml, and fixes in known_bugs/*/fix.toml. docs/faults.md has the format.
Only `install` imports Paddle.
"""

import ast
import functools
import importlib
import importlib.util
import marshal
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import msgspec

from ampcheck.errors import SetupError, UsageError
from ampcheck.files import read_toml
from ampcheck.launch import heap
from ampcheck.own_suite import known_bugs_folder
from ampcheck.text import did_you_mean

FOLDER = Path(__file__).parent
FORMAT_VERSION = 1
ALL_CONTRACTS = "*"
OTHER_EDITS = "AMPCHECK_PATCH_EDITS"
"""Names a JSON file of edits, by patch, that replace the catalogue's. `ampcheck pr` sets it."""
_GAP = r"(?:\s|#[^\n]*\n)*"

_parse = functools.lru_cache(maxsize=32)(ast.parse)

Compiled = dict[str, tuple[bytes, list[str]]]
"""For each module that patches touch, its new code and the functions that they edit."""


class NotApplicable(SetupError):
    """The installed Paddle's source is not what the patch was written for."""


class Edit(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    module: str
    function: str
    """Its dotted name, with classes and enclosing functions. A `*` matches any text."""
    old: str
    new: str


class Patch(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    title: str
    edits: tuple[Edit, ...]
    is_fault: bool = False
    area: str = ""
    cases: tuple[str, ...] = ()
    contracts: tuple[str, ...] = ()
    """The cases and the contracts that should catch the fault."""


class _Source(NamedTuple):
    file: str
    text: str
    origins: tuple[int, ...]
    """For each line, its number in the installed file."""


@functools.cache
def catalogue(folder: Path = FOLDER) -> dict[str, Patch]:
    """Return the known bugs' fixes, and the faults in `folder`."""
    patches = {
        file.parent.name: _converted(file, file.parent.name, read_toml(file), is_fault=False)
        for file in sorted(known_bugs_folder().glob("*/fix.toml"))
    }
    for file in sorted(folder.glob("*.toml")):
        for patch in _read(file):
            if patches.setdefault(patch.name, patch) is not patch:
                raise UsageError(f"{file} names a second patch {patch.name!r}. Rename it.")
    if other := os.environ.get(OTHER_EDITS):
        edits = msgspec.json.decode(Path(other).read_bytes(), type=dict[str, tuple[Edit, ...]])
        for name in edits.keys() & patches.keys():
            patches[name] = msgspec.structs.replace(patches[name], edits=edits[name])
    return patches


def lookup(name: str) -> Patch:
    """Return a patch of the catalogue, or the user's own if `name` is FILE.toml:NAME."""
    file = name.rpartition(":")[0]
    patches = own_patches(file) if file else catalogue()
    if name in patches:
        return patches[name]
    hint = did_you_mean(name, patches)
    place = file or f"{FOLDER} and {known_bugs_folder()}"
    raise UsageError(f"There is no patch {name!r}.{hint} They are listed in {place}.")


def own_patches(file: str) -> dict[str, Patch]:
    return {patch.name: patch for patch in _read(Path(file), prefix=f"{file}:")}


def check_names(names: Iterable[str]) -> None:
    """Raise unless each name is a patch, and all of them fit the installed Paddle together."""
    edited_sources([lookup(name) for name in dict.fromkeys(names)])


def compiled(names: Iterable[str]) -> Compiled:
    """Compile the edited modules for `install`, so that each rank need not do so itself."""
    return compile_patches([lookup(name) for name in dict.fromkeys(names)])


def compile_patches(patches: Sequence[Patch]) -> Compiled:
    edits = [edit for patch in patches for edit in patch.edits]
    return {
        module: (_compiled(source), sorted({e.function for e in edits if e.module == module}))
        for module, source in sorted(_edit_all(patches).items())
    }


def install(modules: Compiled) -> None:
    """Swap the code inside the live functions, so decorators and from-imports see the change."""
    for module, (code, functions) in modules.items():
        _swap_code(module, marshal.loads(code), functions)


def edited_sources(patches: Iterable[Patch]) -> dict[str, str]:
    """Return the new text of each module that the patches touch."""
    return {module: source.text for module, source in _edit_all(patches).items()}


def fits(edit: Edit, source: str) -> bool:
    """Return whether the edit's old text occurs exactly once in its function."""
    return len(_matches(source, edit)) == 1


def _edit_all(patches: Iterable[Patch]) -> dict[str, _Source]:
    sources: dict[str, _Source] = {}
    for patch in patches:
        if not (patch.edits or patch.is_fault):
            raise NotApplicable(f"Patch {patch.name} does not fit the changed code. Update it.")
        for edit in patch.edits:
            try:
                source = sources.get(edit.module) or _read_module(edit.module)
                sources[edit.module] = _edited(source, edit)
            except NotApplicable as reason:
                raise NotApplicable(
                    f"Patch {patch.name} no longer applies: {reason}. Update it, or remove it."
                ) from None
    return sources


def _read(file: Path, prefix: str = "") -> Iterator[Patch]:
    tables = read_toml(file)
    if tables.pop("version", None) != FORMAT_VERSION:
        raise UsageError(f"{file}: it must begin with `version = {FORMAT_VERSION}`.")
    for name, table in tables.items():
        patch = _converted(file, name, table, is_fault=not file.name.startswith("fixes"))
        yield _without_contract_cases(msgspec.structs.replace(patch, name=prefix + name))


def _without_contract_cases(patch: Patch) -> Patch:
    """Migrate an older file's cases such as mlp-fp16-O1-contracts, which ran every contract."""
    cases = tuple(case for case in patch.cases if "contracts" not in case.lower().split("-"))
    if cases == patch.cases:
        return patch
    return msgspec.structs.replace(patch, cases=cases, contracts=(ALL_CONTRACTS,))


def _converted(file: Path, name: str, table: object, is_fault: bool) -> Patch:
    """Build a patch from its table. One with a single edit may hold that edit's keys itself."""
    try:
        fields = msgspec.convert(table, dict[str, object])
        if "edits" not in fields:
            keys = fields.keys() & set(Edit.__struct_fields__)
            fields["edits"] = [{key: fields.pop(key) for key in keys}]
        return msgspec.convert({**fields, "name": name, "is_fault": is_fault}, Patch)
    except msgspec.ValidationError as error:
        raise UsageError(f"{file}: [{name}]: {error}. docs/faults.md has the format.") from None


def _read_module(module: str) -> _Source:
    package, *parts = module.split(".")
    spec = importlib.util.find_spec(package)
    if spec and spec.origin:
        stem = Path(spec.origin).parent.joinpath(*parts)
        for file in (stem / "__init__.py", stem.with_suffix(".py")):
            if file.is_file():
                text = file.read_text(encoding="utf-8")
                return _Source(str(file), text, tuple(range(1, text.count("\n") + 2)))
    raise NotApplicable(f"there is no module {module}")


def _matches(source: str, edit: Edit) -> list[re.Match[str]]:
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
    return matches


def _edited(current: _Source, edit: Edit) -> _Source:
    file, source, origins = current
    matches = _matches(source, edit)
    if len(matches) != 1:
        raise NotApplicable(
            f"{edit.old.strip()!r} occurs {len(matches)} times in {edit.module}.{edit.function}"
        )
    before, after = source[: matches[0].start()], source[matches[0].end() :]
    line = _line_before(matches[0])
    indent = line[: len(line) - len(line.lstrip())]
    new = textwrap.indent(textwrap.dedent(edit.new), indent).strip()
    first = before.count("\n")
    last = first + matches[0][0].count("\n")
    replaced = [origins[min(first + index, last)] for index in range(new.count("\n") + 1)]
    return _Source(file, before + new + after, (*origins[:first], *replaced, *origins[last + 1 :]))


def _line_before(match: re.Match[str]) -> str:
    return match.string[: match.start()].rpartition("\n")[2]


def _pattern(old: str) -> re.Pattern[str]:
    """Return a regex for the same tokens, whatever their wrapping, quotes and comments."""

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
        elif fnmatchcase(node.name, path[0]):
            if path[1:]:
                yield from _definitions(node, path[1:])
            elif isinstance(node, ast.FunctionDef):
                yield node


def _swap_code(name: str, edited: CodeType, functions: Iterable[str]) -> None:
    module = importlib.import_module(name)
    file = str(module.__file__)
    new = {(code.co_name, code.co_firstlineno): (at, code) for at, code in code_objects(edited)}
    live = heap.functions_of(module)
    for target in functions:
        # Swap the enclosing functions too, since they hold a nested function's code as a constant.
        swaps = [
            (function, place[1])
            for function in live
            if (place := new.get((function.__code__.co_name, function.__code__.co_firstlineno)))
            and _encloses(place[0].split("."), target.split("."))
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
            function.__code__ = code


def _encloses(path: list[str], target: list[str]) -> bool:
    return len(path) <= len(target) and all(map(fnmatchcase, path, target))


@functools.lru_cache(maxsize=32)
def _compiled(source: _Source) -> bytes:
    """Compile with the installed file's line numbers, so that tracebacks and coverage are right."""
    tree = ast.parse(source.text)
    for fields in (vars(node) for node in ast.walk(tree) if hasattr(node, "lineno")):
        first, last = fields["lineno"], fields["end_lineno"]
        fields.update(lineno=source.origins[first - 1], end_lineno=source.origins[last - 1])
        if first < last and fields["lineno"] == fields["end_lineno"]:
            fields.update(col_offset=0, end_col_offset=0)  # or it could end before it starts
    return marshal.dumps(compile(tree, source.file, "exec", dont_inherit=True))


def code_objects(scope: CodeType, prefix: str = "") -> Iterator[tuple[str, CodeType]]:
    """Yield the code objects that are nested in `scope`, each with its dotted name."""
    for code in scope.co_consts:
        if isinstance(code, CodeType):
            yield prefix + code.co_name, code
            yield from code_objects(code, f"{prefix}{code.co_name}.")
