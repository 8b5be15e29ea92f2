"""Each optional argument, flag and Strategy field is set by the suite, or is in unswitched.txt.

A switch counts as set if the code that trains, or a contract, has its name as a keyword, an
attribute or a string. Paddle's source is read, not imported.
"""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

import ampcheck

FUNCTIONS = {
    "amp/auto_cast.py": "auto_cast decorate",
    "amp/grad_scaler.py": "GradScaler",
    "distributed/auto_parallel/api.py": (
        "shard_tensor shard_layer shard_optimizer shard_dataloader to_static"
    ),
    "distributed/flex_checkpoint/dcp/load_state_dict.py": "load_state_dict",
    "distributed/flex_checkpoint/dcp/save_state_dict.py": "save_state_dict",
    "nn/clip.py": "ClipGradByGlobalNorm",
    "optimizer/adamw.py": "AdamW",
    "optimizer/sgd.py": "SGD",
}
STRATEGY_PARTS = {"AMP", "GRADIENT_MERGE", "PIPELINE", "RECOMPUTE", "SHARDING"}
LISTED = Path(__file__).with_name("unswitched.txt")
pytestmark = pytest.mark.amp


def optional_arguments(source, names):
    for node in ast.parse(source).body:
        if getattr(node, "name", "") in names:
            parts = [part for part in node.body if getattr(part, "name", "") == "__init__"]
            arguments = (parts[-1] if parts else node).args
            optional = arguments.args[len(arguments.args) - len(arguments.defaults) :]
            yield from (f"{node.name}.{each.arg}" for each in optional + arguments.kwonlyargs)


def switches(paddle):
    found = set()
    for path, names in FUNCTIONS.items():
        source = (paddle / path).read_text()
        found.update(optional_arguments(source, names.split()), re.findall(r"FLAGS_\w+", source))
    constants = (paddle / "distributed/auto_parallel/constants.py").read_text()
    fields = re.findall(r'set_field_default_config\(\s*(\w+),\s*"(\w+)"', constants)
    return found | {f"Strategy.{p.lower()}.{name}" for p, name in fields if p in STRATEGY_PARTS}


def unswitched(switches, sources):
    used = set()
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        match node:
            case ast.keyword(arg=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                used.add(name)
    return {switch for switch in switches if switch.rpartition(".")[2] not in used}


def test_every_switch_is_set_or_has_its_reason():
    if not (spec := importlib.util.find_spec("paddle")):
        pytest.skip("Paddle is not installed")
    known = switches(Path(spec.origin).parent)
    assert {"AdamW.amsgrad", "save_state_dict.async_save", "Strategy.amp.level"} <= known
    rooms = [Path(ampcheck.__file__).parent / room for room in ("train", "models", "contracts")]
    files = [
        file for room in (*rooms, LISTED.with_name("contracts")) for file in room.rglob("*.py")
    ]
    found = unswitched(known, map(Path.read_bytes, files))
    listed = set(re.sub("#.*", "", LISTED.read_text()).split())
    assert not found - listed, f"No test sets these. Add a contract, or a reason to {LISTED.name}."
    assert not (listed & known) - found, f"A test now sets these. Remove them from {LISTED.name}."


def test_a_new_argument_is_noticed():
    source = "class SGD:\n def __init__(self, weights, rate=1, *, fused=False): ..."
    assert unswitched(optional_arguments(source, ["SGD"]), ["SGD([], rate=2)"]) == {"SGD.fused"}
