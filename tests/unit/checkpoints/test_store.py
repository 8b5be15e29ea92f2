"""Which checkpoint of a folder is chosen, and what is said about the others."""

import json
import os
import threading

import pytest

from ampcheck.errors import SetupError
from ampcheck.train.checkpoint_store import MANIFEST, CheckpointStore, digest, publish

RUN = {"case": "mlp-dp2-fp32", "seed": 0}
DATA = "tensors/0_0.distcp"


@pytest.fixture
def add(tmp_path):
    def add(name, step, run=RUN):
        private = tmp_path / "private" / name
        (private / "tensors").mkdir(parents=True)
        (private / DATA).write_text(f"the state before step {step}")
        publish(private, tmp_path / "store" / name, run, step)
        return tmp_path / "store" / name

    return add


def restore(tmp_path, last_step=1000):
    """The chosen step, and the notices. Nothing in the folder may change."""

    def contents():
        paths = (tmp_path / "store").rglob("*")
        return {path: path.is_file() and path.read_bytes() for path in paths}

    before, notices, copy = contents(), [], tmp_path / "copy"
    found = CheckpointStore(tmp_path / "store", RUN, notices.append).restore_latest(last_step, copy)
    assert contents() == before
    if found is None:
        assert not copy.exists()
        return None, notices
    assert (copy / DATA).read_text() == f"the state before step {found.step}"
    return found.step, notices


def test_the_latest_is_chosen_by_step_and_not_by_name_or_date(tmp_path, add):
    for date, (name, step) in enumerate([("step1", 100), ("step999", 20), ("zzz", 9)]):
        folder = add(name, step)
        for path in (folder, *folder.rglob("*")):
            os.utime(path, (date, date))
    assert restore(tmp_path) == (100, [])


def rewrite(folder, signed=True, **changes):
    manifest = {**json.loads((folder / MANIFEST).read_text()), **changes}
    if signed:
        del manifest["sha256"]
        manifest["sha256"] = digest(manifest)
    (folder / MANIFEST).write_text(json.dumps(manifest))


def make_pipe(path):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "half-written": (lambda f: (f / MANIFEST).unlink(), "half-written"),
    "truncated data": (lambda f: os.truncate(f / DATA, 5), "truncated or corrupt"),
    "changed data": (lambda f: (f / DATA).write_text("the state before step 99"), "checksum"),
    "missing data": (lambda f: (f / DATA).unlink(), "incomplete"),
    "a pipe for data": (lambda f: make_pipe(f / DATA), "is not a file"),
    "truncated manifest": (lambda f: os.truncate(f / MANIFEST, 30), "truncated or not JSON"),
    "binary manifest": (lambda f: (f / MANIFEST).write_bytes(b"\x80\xff"), "not JSON"),
    "changed step": (lambda f: rewrite(f, signed=False, step=500), "has been changed"),
    "no files": (lambda f: rewrite(f, files={}), "has been changed"),
    "a file outside": (lambda f: rewrite(f, files={"../good/x": ""}), "has been changed"),
    "another tool's": (lambda f: (f / MANIFEST).write_text("[1]"), "ampcheck did not write"),
    "another run's": (lambda f: rewrite(f, run={**RUN, "seed": 3}), "foreign, with seed=3"),
    "a newer format": (lambda f: rewrite(f, version=3), "in format 3"),
    "too far on": (lambda f: rewrite(f, step=1001), "beyond the 1000 steps"),
    "writable by the group": (lambda f: (f / MANIFEST).chmod(0o660), "not safe to load"),
    "writable by all": (lambda f: (f / MANIFEST).chmod(0o606), "not safe to load"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_checkpoint_is_passed_over_with_a_notice_and_kept(tmp_path, add, kind):
    damage, reason = DAMAGE[kind]
    add("good", 10)
    damage(add("bad", 20))

    step, (notice,) = restore(tmp_path)

    assert step == 10
    assert notice.startswith("passing over 'bad': ")
    assert reason in notice


def test_a_checkpoint_of_another_user_is_not_copied(tmp_path, add, monkeypatch):
    add("theirs", 10)
    us = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: us)
    step, (notice,) = restore(tmp_path)
    assert step is None
    assert "another user can have written" in notice


def test_a_generous_umask_leaves_a_checkpoint_private_and_usable(tmp_path, add):
    mask = os.umask(0)
    try:
        folder = add("ours", 10)
    finally:
        os.umask(mask)
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*")))
    assert restore(tmp_path) == (10, [])


def test_many_bad_ones_share_a_notice_and_leave_no_copy(tmp_path, add):
    for step in range(5):
        os.truncate(add(f"s{step}", step) / DATA, 1)
    (tmp_path / "store" / "notes.txt").write_text("not a checkpoint")
    step, (notice,) = restore(tmp_path)
    assert step is None
    assert notice.startswith("passing over 's4', 's3', 's2' and 2 more: ")


def test_a_folder_that_cannot_be_made_is_a_clear_error(tmp_path, add):
    (tmp_path / "store").write_text("a file")
    store = CheckpointStore(tmp_path / "store", RUN, print)
    with pytest.raises(SetupError, match="Give --checkpoint-dir a folder"), store.held():
        pass
    with pytest.raises(SetupError, match="cannot write the checkpoint"):
        add("first", 1)


def test_a_second_process_with_the_same_run_waits(tmp_path):
    events, waits = [], threading.Event()

    def second():
        with CheckpointStore(tmp_path, RUN, lambda _: waits.set()).held():
            events.append("second")

    thread = threading.Thread(target=second)
    with CheckpointStore(tmp_path, RUN, events.append).held():
        thread.start()
        assert waits.wait(60)
        with CheckpointStore(tmp_path, {**RUN, "seed": 1}, events.append).held():
            events.append("first, and another run")
    thread.join()
    assert events == ["first, and another run", "second"]
