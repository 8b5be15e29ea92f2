"""Checksums of the code that a model's training runs. A change invalidates its checkpoints."""

import hashlib
import sys
from collections import defaultdict
from pathlib import Path

import paddle

from ampcheck import codec
from ampcheck.cases.recipe import RunSpec
from ampcheck.train.choice import new_trainer


def checksums(payload: object) -> dict[str, str]:
    """Train, and return a checksum for each top-level package that was imported.

    All of Paddle's files are included, since each layout imports different ones.
    """
    before = set(sys.modules)
    new_trainer(codec.convert(payload, RunSpec)).run()
    files: dict[str, list[Path]] = defaultdict(list)
    for name in sorted(set(sys.modules) - before):
        package, file = name.partition(".")[0], getattr(sys.modules[name], "__file__", None)
        if file and package not in (*sys.stdlib_module_names, "ampcheck", "paddle"):
            files[package].append(Path(file))
    files["paddle"] = sorted(Path(paddle.__path__[0]).rglob("*.py"))
    return {package: _checksum(paths) for package, paths in files.items()}


def _checksum(files: list[Path]) -> str:
    content = b"".join(file.read_bytes() for file in files if file.is_file())
    return hashlib.sha256(content).hexdigest()[:16]
