"""Finds out, before a script runs, whether it may call `paddle.distributed.spawn`.

It searches the text of the script and of what that imports. Parsing a project would take seconds.
"""

import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

_IMPORT = re.compile(r"^[ \t]*(?:from\s+([.\w]+)\s+)?import\s+(\([^)]*\)|.*)", re.MULTILINE)
_ALIAS = re.compile(r"\bdistributed\s+as\s+(\w+)")
_IMPORT_OF_SPAWN = re.compile(r"from\s+paddle\.distributed[.\w]*\s+import\s+(\([^)]*|.*)\bspawn\b")
_NEVER_SEARCHED = {"paddle", "ampcheck", *sys.stdlib_module_names}


def may_spawn(script: str, is_module: bool) -> bool:
    """Search the project's modules, and those of libraries that the project imports directly."""
    folders = [Path.cwd(), *(() if is_module else Path(script).resolve().parents[:2])]
    roots = (*folders, *(Path(entry).resolve() for entry in sys.path))
    todo = [*_files(f"{script}.__main__", roots)] if is_module else [Path(script).resolve()]
    first, seen = set(todo), set(todo)
    locate = functools.cache(_files)
    while todo:
        file = todo.pop()
        source = re.sub(r"#.*|\\\n", "", file.read_text(errors="replace"))
        if "spawn" in source and _mentions_spawn(source):
            return True
        is_library = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
        for name in _imported_names(source) if file in first or not is_library else ():
            dots = len(name) - len(name.lstrip("."))
            found = locate(name[dots:], file.parents[dots - 1 : dots] if dots else roots) - seen
            todo += found
            seen |= found
    return False


def _mentions_spawn(source: str) -> bool:
    names = "|".join(["distributed", *_ALIAS.findall(source)])
    return bool(re.search(rf"\b({names})\.spawn\b", source) or _IMPORT_OF_SPAWN.search(source))


def _imported_names(source: str) -> Iterator[str]:
    for package, names in _IMPORT.findall(source):
        prefix = package + "." * bool(package.strip("."))
        imported = (prefix + name for name in re.findall(r"[\w.*]+", names))
        yield from (name for name in imported if name.partition(".")[0] not in _NEVER_SEARCHED)


def _files(name: str, roots: Sequence[Path]) -> set[Path]:
    """Return the files that importing `name` may run."""
    files = set()
    for folder in roots:
        for part in name.split("."):
            files |= {folder / f"{part}.py", folder / part / "__init__.py"}
            if not os.path.isdir(folder := folder / part):
                break
    return {file for file in files if os.path.isfile(file) and os.access(file, os.R_OK)}
