"""The log that gives a script's reruns what its first run got."""

from ampcheck.scripts import input_log
from ampcheck.scripts.input_log import InputLog


def run(log, values, takes_branch=False):
    given = []
    for value in values:
        if takes_branch:
            log.first_value("tensor", "from a branch")
        given.append(log.first_value("tensor", value))
    return given


def first_and_second(path, *runs):
    return [run(InputLog(path, records=not index), *words) for index, words in enumerate(runs)]


def test_a_branch_that_only_one_run_takes_shifts_nothing(tmp_path):
    assert first_and_second(tmp_path / "log", ("ab", True), ("xy",)) == [["a", "b"]] * 2


def test_a_rerun_keeps_its_own_values_where_the_log_has_none(tmp_path, monkeypatch):
    monkeypatch.setattr(input_log, "_BYTES_PER_RANK", 1000)
    _, second = first_and_second(tmp_path / "log", (["a", "large" * 1000, "c"],), ("wxyz",))
    assert second == ["a", "x", "c", "z"]
