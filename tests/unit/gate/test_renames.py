"""The suite's fixes follow a change that renames or moves what they edit."""

import re

import msgspec
import pytest

from ampcheck.gate.renames import adapted_edit, adapted_fixes
from ampcheck.gate.trees import Tree
from ampcheck.launch import paddle_build
from ampcheck.patches import patching
from ampcheck.patches.patching import Edit

OLD = """\
class Scaler:
    def unscale(self, grads, mesh):
        self._found = check(grads, mesh=mesh)
        state = State.UNSCALED
        return state
    def reset(self):
        self._seen = State.UNSCALED
"""
FIX = Edit(
    "m",
    "Scaler.unscale",
    "state = State.UNSCALED",
    'self._seen = agree(self._found, "mesh", mesh=mesh)\nstate = State.UNSCALED',
)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("unscale", "unscale_all"),
        ("Scaler", "LossScaler"),
        ("state", "phase"),
        ("_found", "_found_inf"),
        ("_seen", "_known"),  # which the function itself does not use
        (r"mesh(?=\))", "ranks"),  # but not the keyword or the string
    ],
)
def test_a_fix_follows_a_renaming(old, new):
    def renamed(text):
        return re.sub(rf"\b{old}\b", new, text)

    wanted = Edit("m", renamed(FIX.function), renamed(FIX.old), renamed(FIX.new))
    assert adapted_edit(FIX, OLD, renamed(OLD)) == wanted != FIX


def test_a_fix_follows_its_code_into_a_new_function_that_has_its_variables():
    moved = OLD.replace("        state =", "    def finish(self, mesh):\n        state =")
    assert adapted_edit(FIX, OLD, moved).function == "Scaler.finish"
    assert adapted_edit(FIX, OLD, moved.replace("finish(self, mesh)", "finish(self)")) is None


def test_a_changed_value_is_no_renaming():
    assert (
        adapted_edit(FIX, OLD, OLD.replace("state = State.UNSCALED", "state = State.INIT")) is None
    )


def test_a_fix_that_cannot_follow_does_not_apply():
    with pytest.raises(patching.NotApplicable, match="does not fit the changed code"):
        patching.edited_sources([patching.Patch("lost", "", edits=())])


@pytest.mark.usefixtures("paddle_of_the_patches")
def test_the_fixes_of_shard_scaler_fit_once_its_local_function_is_renamed(tmp_path, monkeypatch):
    base, path = Tree(paddle_build().location), "distributed/auto_parallel/api.py"
    text = base.read(path).replace(b"unscale_method", b"unscale_gradients")
    fixes = adapted_fixes(base, Tree(base.package, {path: text}))
    (tmp_path / "fixes").write_bytes(msgspec.json.encode(fixes))
    monkeypatch.setenv(patching.OTHER_EDITS, str(tmp_path / "fixes"))
    (edit,) = patching.catalogue.__wrapped__()["overflow-stays-on-stage"].edits
    assert edit.function == "shard_scaler.unscale_gradients"
    assert patching.fits(edit, text.decode())
    assert not any("unscale_method" in edit.function for name in fixes for edit in fixes[name])
