"""Paddle with the library, against Paddle as it comes."""

import json
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

from ampcheck import cpu_half
from ampcheck.cpu_half import native
from ampcheck.errors import SetupError
from ampcheck.launch import Job
from ampcheck.launch.environment import rank_environment

TRAINING = Path(__file__).parent / "on_ranks" / "training.py"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    found = tmp_path_factory.mktemp("plain") / "found.json"
    subprocess.run([sys.executable, TRAINING, found], env=rank_environment("cpu"), check=True)
    return json.loads(found.read_text())


@pytest.fixture(scope="module")
def installed(launcher, tmp_path_factory):
    return launcher.run(Job(f"{TRAINING}:measure", {}, 1, tmp_path_factory.mktemp("logs")))[0]


def test_fp32_training_is_unchanged_to_the_bit(plain, installed):
    losses, weights = installed["training"]
    assert losses[-1] < 0.7 * losses[0]
    assert [losses, weights] == plain["training"]


def test_paddles_libraries_keep_their_order(plain, installed):
    """In another order, Paddle gets copies of shared templates that need AVX-512."""
    count = plain["libraries"].index("libcommon.so") + 1
    assert installed["libraries"][:count] == plain["libraries"][:count]
    assert plain["libraries"][0] == "libpaddle.so"


@pytest.mark.parametrize("name", ["TensorAdd", "GlooCommContext::AllReduce", "tcp_connect"])
def test_an_override_that_paddle_does_not_call_is_named(plain, name):
    assert name in plain["late"]
    assert "pip install paddlepaddle==" in plain["late"]


def test_the_self_test_fails_without_the_library(plain):
    assert "the test that casts round to nearest gave a wrong result" in plain["self_test"]


def test_a_private_name_that_goes_costs_only_what_needs_it(launcher, tmp_path):
    (tried,) = launcher.run(Job(f"{TRAINING.with_name('renamed.py')}:attempt", {}, 1, tmp_path))
    assert [tried[use] for use in ("disabled", "float16", "scaler")] == ["works"] * 3
    assert "ampcheck needs updating" in tried["bfloat16"]
    assert "_is_custom_device_bfloat16_supported" in tried["bfloat16"]
    assert "_dygraph_tracer" in tried["scaler, later"]
    assert "no static graphs" in tried["static"]


def test_only_what_exists_is_replaced():
    owner = types.SimpleNamespace(present=1)
    assert (native.replace(owner, "present", 2), owner.present) == (1, 2)
    with pytest.raises(AttributeError, match="renamed"):
        native.replace(owner, "renamed", 2)


def test_installing_after_paddle_is_imported_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", types.ModuleType("paddle"))
    before = dict(os.environ)
    with pytest.raises(SetupError, match="before `import paddle`"):
        cpu_half.install()
    assert os.environ == before
