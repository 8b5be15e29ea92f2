import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from ampcheck.checks.verdict import Finding
from ampcheck.cli import main
from ampcheck.report import history
from ampcheck.report.results import mark_latest, new_run_folder, write_results


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def report(capsys):
    def report(*words):
        status = main(["report", *map(str, words)])
        return status, *capsys.readouterr()

    return report


def leave(run, root="amp-results"):
    folder = new_run_folder(Path(root))
    write_results(run, folder)
    mark_latest(folder)
    return folder


def test_by_default_the_latest_run_becomes_a_page_and_a_summary(report, make_case, make_run):
    leave(make_run(make_case(verdict="fail")))
    leave(make_run(make_case()))
    status, _, said = report("--check")
    assert status == 0
    assert "wrote amp-results/report.html" in said
    assert "AMP suite passed" in Path("amp-results/summary.md").read_text("utf-8")
    assert "mlp-dp2-fp16-O1" in Path("amp-results/report.html").read_text("utf-8")


def test_downloaded_shards_merge_and_a_missing_one_is_reported(report, make_case, make_run):
    leave(make_run(make_case(verdict="fail"), day=1), "shards/a")
    first = leave(make_run(make_case("mlp-fp32"), shard="1/3"), "shards/a")
    write_results(make_run(make_case("gpt-fp32"), shard="3/3"), Path("shards/c"))
    status, summary, said = report("shards", first, "--markdown", "-", "--check")
    assert status == 1
    assert "AMP suite incomplete\n\n**2 passed** in 20 s" in summary
    assert "no results from shard 2/3" in summary
    assert "no results from shard 2/3" in said
    assert not Path("amp-results").exists()

    write_results(make_run(shard="2/3"), Path("shards/b"))
    assert report("shards", "--markdown", "-", "--check")[0] == 0


def test_a_second_try_counts_and_the_first_failure_is_reported(report, make_case, make_run):
    first = leave(make_run(make_case(verdict="fail"), day=1, commit="c"))
    second = leave(make_run(make_case(), day=2, commit="c"))
    _, summary, _ = report(second, first, "--markdown", "-")
    assert "**1 passed**" in summary
    assert "Failed in an earlier try: mlp-dp2-fp16-O1" in summary


def test_a_later_skip_does_not_hide_a_failure(report, make_case, make_run):
    first = leave(make_run(make_case(verdict="fail"), day=1, commit="c"))
    second = leave(make_run(make_case(verdict="skip"), make_case("mlp"), day=2, commit="c"))
    assert report(first, second, "--markdown", "-", "--check")[0] == 1


def test_a_shard_that_stopped_early_leaves_the_run_incomplete_until_it_is_repeated(
    report, make_case, make_run
):
    leave(make_run(make_case(), shard="1/2"), "shards/a")
    leave(make_run(shard="2/2", device="", unfinished="it was interrupted"), "shards/b")
    status, _, said = report("shards", "--check")
    assert (status, "shard 2/2: it was interrupted" in said) == (1, True)
    assert Path("amp-results/report.html").exists()
    leave(make_run(make_case("mlp"), shard="2/2", day=21, commit="c0ffee20"), "shards/c")
    assert report("shards", "--markdown", "-", "--check")[0] == 0


def test_the_project_says_where_the_results_are(report, make_case, make_run, monkeypatch):
    Path("pyproject.toml").write_text('[tool.ampcheck]\nresults = "out"')
    leave(make_run(make_case(verdict="fail")), "out")
    leave(make_run(make_case()), "below/amp-results")
    monkeypatch.chdir("below")
    assert report("--check")[0] == 1
    assert "1 failed" in Path("../out/summary.md").read_text("utf-8")


def test_a_patched_run_says_so_and_stays_out_of_the_history(report, make_case, make_run):
    leave(make_run(make_case(), patches=["some-fix"]))
    _, summary, _ = report("--markdown", "-", "--history", "store")
    assert "passed, with Paddle patched" in summary
    assert "patched with some-fix" in summary
    assert not list(Path().glob("store/*/*.json"))


@pytest.mark.parametrize("verdicts", [["pass", "fail"], ["error"], ["skip"], []], ids=str)
def test_only_check_turns_a_bad_run_into_a_bad_status(report, make_case, make_run, verdicts):
    leave(make_run(*(make_case(f"mlp-dp{i + 2}-fp32", v) for i, v in enumerate(verdicts))))
    assert report("--markdown", "-")[0] == 0
    assert report("--markdown", "-", "--check")[0] == 1


def test_history_is_recorded_unless_told_not_to(report, make_case, make_run):
    leave(make_run(make_case(), day=1))
    report("--markdown", "-", "--history", "store")
    leave(make_run(make_case(error=0.009), day=2))
    _, _, said = report("--markdown", "-", "--history", "store", "--no-record")
    assert "error jumped: mlp-dp2-fp16-O1" in said
    assert [path.parent.name for path in Path("store").glob("*/*.json")] == ["c0ffee01"]


STRANGERS = {
    "commit": ({"commit": "other"}, "not shards of one run: commit is"),
    "device": ({"device": "gpu"}, "not shards of one run: device is"),
    "tier": ({"tier": "full"}, "not shards of one run: tier is"),
    "selection": ({"selection": "other"}, "not shards of one run: selection is"),
    "patches": ({"patches": ["a-fault"]}, "not shards of one run: patches is"),
    "count": ({"shard": "2/3"}, "cut into 2 and 3 shards"),
    "shard": ({"shard": "0/2"}, "shard='0/2' must be I/N"),
    "start": ({"started": "noon"}, "started='noon' is not a time"),
}


@pytest.mark.parametrize(("change", "message"), STRANGERS.values(), ids=list(STRANGERS))
def test_results_that_do_not_belong_together_are_refused(report, make_run, change, message):
    first = make_run(shard="1/2", tier="pr", selection="one")
    folders = leave(first), leave(replace(first, **{"shard": "2/2", **change}))
    status, _, said = report(*folders, "--history", "store")
    assert status == 2
    assert message in said
    assert not Path("store").exists()


MISTAKES = {
    "no-results": ("nowhere", "there are no results at nowhere"),
    "no-coverage": ("--coverage nowhere.xml", "cannot read nowhere.xml"),
    "not-xml": ("--coverage faults.json", "is not a coverage report"),
    "junit": ("--coverage junit.xml", "is not a coverage report"),
    "nothing-measured": ("--coverage empty.xml", "is empty"),
    "swapped": ("--paddle-coverage faults.json", "wrong kind of file"),
    "onto-an-input": ("--html amp-results/latest/results.json", "would be overwritten"),
    "onto-each-other": ("--html out --markdown ./out", "would be overwritten"),
    "onto-a-folder": ("--html amp-results", "is not a plain file"),
}


@pytest.mark.parametrize(("words", "message"), MISTAKES.values(), ids=list(MISTAKES))
def test_a_mistake_gets_one_line_and_writes_nothing(report, make_run, score_files, words, message):
    leave(make_run())
    shutil.copy(score_files[2], "faults.json")
    Path("junit.xml").write_text("<testsuites/>")
    Path("empty.xml").write_text('<coverage lines-valid="0" lines-covered="0"/>')
    before = set(Path().rglob("*"))
    status, _, said = report(*words.split())
    assert (status, said.count("\n")) == (2, 1)
    assert message in said
    assert set(Path().rglob("*")) == before


def test_without_plotly_the_summary_is_still_written(report, make_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    leave(make_run())
    status, _, said = report()
    assert status == 2
    assert "pip install plotly" in said
    assert Path("amp-results/summary.md").exists()


@pytest.mark.parametrize("name", ["report.html", "summary.md"])
def test_only_our_own_files_are_replaced_unasked(report, make_case, make_run, name):
    leave(make_run(make_case()))
    assert (report()[0], report()[0]) == (0, 0)
    Path("amp-results", name).write_text("my own")
    status, _, said = report()
    assert (status, "ampcheck did not write it" in said) == (2, True)
    assert Path("amp-results", name).read_text() == "my own"


def test_an_inconclusive_case_keeps_merged_shards_from_passing(report, make_case, make_run):
    missing = Finding("gradients", "no-proof", "noise hides them", inconclusive=True)
    leave(make_run(make_case(), shard="1/2"), "shards/a")
    leave(make_run(make_case("mlp-fp32", "inconclusive", findings=[missing]), shard="2/2"), "b")
    status, text, _ = report("shards", "b", "--check", "--markdown", "-", "--history", "store")
    assert status == 1
    for part in (
        "AMP suite incomplete",
        "**1 inconclusive, 1 passed**",
        "| `mlp-fp32` | `[gradients/no-proof] noise hides them` |",
    ):
        assert part in text
    later = history.make_entry(make_run(make_case(), day=21), {})
    (point,), _ = history.read_earlier(Path("store"), [later], 10)
    assert history.point_status(point) == "incomplete"
