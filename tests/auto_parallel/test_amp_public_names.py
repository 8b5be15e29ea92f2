"""Each public name of paddle.amp and of auto-parallel is used by the suite, or is listed here.

A name counts as used if the code that trains, or a contract, refers to it. Paddle's source is read,
not imported. For the statements that really run, see ci/coverage.sh.
"""

import ast
import importlib.util
from pathlib import Path

import pytest

import ampcheck

UNREACHED = {
    "compare_accuracy": "It writes a spreadsheet, which needs xlsxwriter. The contract "
    "compared-dumps judges its parsing and pairing.",
    "shard_op": "It annotates programs of the old static graph, which PIR has replaced.",
}
INDIRECT = {
    "DistModel": "to_static",
    "ShardingStage2": "ShardingStage",
    "ShardingStage3": "ShardingStage",
    "enable_operator_stats_collection": "collect_operator_stats",
    "disable_operator_stats_collection": "collect_operator_stats",
}
"""Reached through another name, or through one that is put together from a stage's number."""
pytestmark = pytest.mark.amp


def nodes(*files):
    return [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]


def public_names(paddle):
    names = {
        alias.asname or alias.name
        for node in nodes(paddle / "distributed" / "__init__.py")
        if isinstance(node, ast.ImportFrom)
        and (str(node.module).startswith("auto_parallel") or node.module == "paddle.base.core")
        for alias in node.names
    }
    for node in nodes(paddle / "amp" / "__init__.py", paddle / "amp" / "debugging.py"):
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            names.update(ast.literal_eval(node.value))
    return names


def used_names(*folders):
    """Attributes, imported names and the fixed parts of f-strings. Comments do not count."""
    names = set()
    for node in nodes(*(file for folder in folders for file in folder.rglob("*.py"))):
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.alias):
            names.add(node.name)
        elif isinstance(node, ast.JoinedStr):
            names.update(part.value for part in node.values if isinstance(part, ast.Constant))
    return names


def unreached(public, used):
    return {name for name in public if name not in used and INDIRECT.get(name) not in used}


@pytest.fixture(scope="module")
def used():
    rooms = [Path(ampcheck.__file__).parent / room for room in ("train", "models", "contracts")]
    return used_names(*rooms, Path(__file__).with_name("contracts"))


def test_every_public_name_is_used_or_has_its_reason(used):
    if not (spec := importlib.util.find_spec("paddle")):
        pytest.skip("Paddle is not installed")
    public = public_names(Path(spec.origin).parent)
    assert {"auto_cast", "shard_tensor", "check_numerics"} <= public
    strays = sorted(unreached(public, used) - UNREACHED.keys())
    assert not strays, f"No case uses {strays}. Add a contract, or a reason to UNREACHED."


def test_no_reason_is_stale(used):
    assert unreached(UNREACHED, used) == UNREACHED.keys()


def test_a_new_name_is_noticed(used, tmp_path):
    sources = {
        "distributed/__init__.py": "from .auto_parallel.api import reshard, shard_everything",
        "amp/__init__.py": "__all__ = ['decorate', 'cast_to_fp8']",
        "amp/debugging.py": "",
    }
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    assert unreached(public_names(tmp_path), used) == {"shard_everything", "cast_to_fp8"}
