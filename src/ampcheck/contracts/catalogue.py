"""Finds the contracts by parsing their files, which import Paddle and so load only on ranks."""

import ast
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ampcheck.cases.case import Case, parse_case
from ampcheck.errors import UsageError
from ampcheck.own_suite import SUITE, suite_folder

SETUPS: dict[str, Case] = {
    name: parse_case(f"mlp-{name}") for name in ("fp16-O1", "bf16-O2", "dp2-fp16-O2", "tp2-bf16-O1")
}
"""The layouts and precisions in which a contract runs. No model is built."""


@dataclass(frozen=True)
class Contract:
    file: Path
    function: str
    line: int
    promise: str
    """The first paragraph of its docstring."""
    on: Sequence[str] = ()
    """It runs in the setups that have any of these names or words, or in all if there are none."""
    since: str = "0"
    """The first release of Paddle that has the API under test."""

    @property
    def name(self) -> str:
        return self.function.removeprefix("test_").replace("_", "-")

    @property
    def test_id(self) -> str:
        return f"{SUITE}/contracts/{self.file.name}::{self.function}"

    @property
    def setups(self) -> list[str]:
        return [setup for setup in SETUPS if not self.on or _words(setup) & {*self.on}]


def _words(setup: str) -> set[str]:
    return {setup, SETUPS[setup].layout or "single", SETUPS[setup].dtype}


@functools.cache
def all_contracts() -> dict[str, Contract]:
    """Return the suite's contracts by name."""
    found: dict[str, Contract] = {}
    for file in sorted((suite_folder() / "contracts").glob("test_*.py")):
        for contract in contracts_in(file):
            if (first := found.setdefault(contract.name, contract)) is not contract:
                raise UsageError(
                    f"{first.test_id} and {contract.test_id} would share a finding code. "
                    "Rename one of them."
                )
    return found


@functools.cache
def contracts_in(file: Path) -> list[Contract]:
    return [
        _read(file, node)
        for node in ast.parse(file.read_bytes(), file).body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
    ]


def _read(file: Path, function: ast.FunctionDef) -> Contract:
    place = f"{file}:{function.lineno}: {function.name}"
    decorator = function.decorator_list[0] if function.decorator_list else None
    docstring = ast.get_docstring(function)
    if not (decorator and docstring and ast.unparse(decorator).partition("(")[0] == "contract"):
        raise UsageError(f"{place} needs @contract as its first decorator, and a docstring.")
    promise = " ".join(docstring.partition("\n\n")[0].split())
    keywords = decorator.keywords if isinstance(decorator, ast.Call) else []
    try:
        options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
        contract = Contract(file, function.name, function.lineno, promise, **options)
    except (TypeError, ValueError):
        message = f"{place}: @contract takes only `on` and `since`, as literals."
        raise UsageError(message) from None
    words = sorted({word for setup in SETUPS for word in _words(setup)})
    if not set(contract.on) <= set(words):
        raise UsageError(f"{place}: `on` must be a list of words from {', '.join(words)}.")
    return contract
