import contextlib
import os

import pytest
import soak

from ampcheck.launch import RankFailure, trial


@pytest.fixture
def run_soak(monkeypatch, capsys):
    monkeypatch.setenv("TMPDIR", os.environ.get("TMPDIR", "/tmp"))  # the soak changes it
    monkeypatch.setattr(soak, "WARM_UP_LAUNCHES", 1)
    # This process has the rest of the test run in it.
    monkeypatch.setitem(soak.ALLOWED_GROWTH, "memory_kb", 50_000)

    def run(launcher):
        monkeypatch.setattr(soak, "open_launcher", lambda *_: contextlib.nullcontext(launcher))
        return soak.main(["--launches=3"]), capsys.readouterr().out

    return run


def test_real_launches_pass(run_soak, launcher):
    status, report = run_soak(launcher)
    assert status == 0, report
    assert "3 launches of 2 ranks, 0 failed" in report


def test_flakes_and_leaks_fail(run_soak):
    class Leaky:
        def __init__(self):
            self.kept = []

        def run(self, job):
            self.kept.append(
                files.enter_context((job.log_dir.parent / str(len(self.kept))).open("w"))
            )
            if len(self.kept) == 2:
                raise RankFailure("hung", [0], "rank 0 hung")
            return [] if len(self.kept) == 3 else trial.expected_results(job.ranks)

    with contextlib.ExitStack() as files:
        status, report = run_soak(Leaky())
    assert status == 1
    for problem in ("launch 1: rank 0 hung", "launch 2 gave []", "descriptors grew", "files grew"):
        assert problem in report
