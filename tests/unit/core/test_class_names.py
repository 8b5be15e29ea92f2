"""No name stands for two classes, so that a search for it finds one thing."""

import ast
from collections import Counter
from pathlib import Path

import ampcheck
from ampcheck import paddle_types


def test_each_public_class_has_its_own_name():
    trees = (ast.parse(file.read_bytes()) for file in Path(ampcheck.__file__).parent.rglob("*.py"))
    names = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    counts = Counter([*names, *paddle_types.__annotations__])
    assert len(counts) > 100
    assert [name for name, count in counts.items() if count > 1 and name[0] != "_"] == []
