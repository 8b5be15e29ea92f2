"""A checked script's ranks start with Paddle imported, and the script cannot tell."""

import marshal
import runpy
import sys
from importlib.machinery import SourceFileLoader

from ampcheck.scripts.imports import share_bytecode

SETS_A_FLAG = """
import os, sys
assert "paddle" not in sys.modules and "FLAGS_call_stack_level" not in os.environ
os.environ["FLAGS_call_stack_level"] = "2"
from paddle.base import get_flags
print(get_flags("FLAGS_call_stack_level"))
"""


def output_of(command, folder, source):
    (folder / "train.py").write_text(source)
    done = command("check", "-n", 1, "--device", "cpu", "--log-dir", "logs", "train.py")
    assert "run/no-steps" in done.stdout
    return (folder / "logs" / "script" / "rank0.log").read_text()


def test_a_flag_that_is_set_before_the_import_applies(command, tmp_path):
    assert "{'FLAGS_call_stack_level': 2}" in output_of(command, tmp_path, SETS_A_FLAG)


def test_a_script_s_module_comes_before_one_that_paddle_has_imported(command, tmp_path):
    (tmp_path / "httpx.py").write_text("print('my own')")
    assert "my own" in output_of(command, tmp_path, "import httpx")


def test_a_module_is_compiled_once_unless_its_text_changes(tmp_path, monkeypatch):
    for name in ("source_to_code", "set_data"):
        monkeypatch.setattr(SourceFileLoader, name, getattr(SourceFileLoader, name))
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    (tmp_path / "compiled_once.py").write_text("value = 1")
    share_bytecode(str(tmp_path))
    assert runpy.run_module("compiled_once")["value"] == 1
    (kept,) = tmp_path.glob("bytecode-*")
    kept.write_bytes(marshal.dumps(compile("value = 2", "", "exec")))
    assert runpy.run_module("compiled_once")["value"] == 2
    (tmp_path / "compiled_once.py").write_text("value = 3")
    assert runpy.run_module("compiled_once")["value"] == 3
    assert not (tmp_path / "__pycache__").exists()
