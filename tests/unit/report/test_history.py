import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from ampcheck.cases.names import Renames
from ampcheck.errors import SetupError
from ampcheck.report import history
from ampcheck.report.content import gather
from ampcheck.report.scores import Scores
from ampcheck.report.trends import Failing


@pytest.fixture
def store(tmp_path):
    return tmp_path / "history"


@pytest.fixture
def report(store):
    def report(*runs, scores=None, renames=None, record=True):
        return gather(runs, scores or Scores(), Renames(renames), store, record=record)

    return report


def commits(report):
    return [point[0].commit[-2:] for point in report.trends.points]


def test_a_trend_holds_the_earlier_runs_on_this_device_once_each(report, make_case, make_run):
    for day in (3, 1, 9, 3):
        report(make_run(make_case(), day=day))
    report(make_run(make_case(), day=2, device="gpu"))
    report(make_run(make_case(), day=4), record=False)
    assert commits(report(make_run(make_case(), day=5))) == ["01", "03", "05"]


def test_runs_with_a_jitter_have_a_trend_of_their_own(report, make_case, make_run):
    for day, jitter in enumerate((0, 1, 0), 1):
        report(make_run(make_case(), day=day, jitter=jitter))
    assert commits(report(make_run(make_case(), day=4, jitter=2))) == ["02", "04"]
    assert commits(report(make_run(make_case(), day=5))) == ["01", "03", "05"]


def test_only_the_newest_runs_are_read(store, make_run):
    entries = [history.make_entry(make_run(day=day), {}) for day in range(1, 6)]
    for entry in entries:
        history.record(store, entry)
    assert history.read_earlier(store, entries[-1:], 2) == ([entries[2:3], entries[3:4]], [])


def test_shards_recorded_apart_make_one_point(report, make_case, make_run):
    report(make_run(make_case("mlp-fp32"), day=1, shard="1/2"))
    report(make_run(make_case("gpt-fp32", "fail"), day=1, shard="2/2"))
    trends = report(make_run(make_case("mlp-fp32"), make_case("gpt-fp32"), make_case())).trends
    assert [row.tobytes() for row in trends.outcomes] == [b"pp", b"fp", b"-p"]


def test_a_repeated_shard_makes_no_second_point_but_a_repeated_run_does(
    report, make_case, make_run
):
    def shard(day, label, verdict="pass", commit="one"):
        case = make_case(f"mlp-dp{2 * int(label[0])}", verdict)
        return make_run(case, day=day, shard=label, commit=commit)

    tries = [shard(1, "1/2"), shard(2, "2/2", "fail"), shard(3, "2/2")]
    for shown in (tries[:2], tries[::2], tries):
        (point,) = report(*shown).trends.points
    assert (history.point_status(point), len(history.last_tries(point))) == ("passed", 2)
    report(shard(4, "1/2"), shard(5, "2/2"))
    points = report(shard(6, "1/2", commit="two")).trends.points
    assert list(map(history.point_status, points)) == ["passed", "passed", "incomplete"]


@pytest.mark.parametrize("is_linked", [True, False], ids=["today", "stored-by-a-release"])
@pytest.mark.parametrize(
    "nights",
    [
        {"pf": "failed", "-p": "incomplete"},
        {"fp": "failed", "p-": "incomplete"},
        {"-p": "incomplete", "pf": "failed", "p-": "incomplete", "pp": "passed"},
        {"pfp": "failed", "-pp": "incomplete", "p--": "incomplete"},
    ],
    ids=" ".join,
)
def test_each_night_of_a_commit_keeps_its_status(
    report, make_case, make_run, monkeypatch, nights, is_linked
):
    if not is_linked:
        monkeypatch.setattr(history, "link", list)
    for day, letters in enumerate(nights, 1):
        shards = [
            make_run(
                make_case(f"mlp-dp{2 * number}", {"p": "pass", "f": "fail"}[letter]),
                day=1 if is_linked else day,
                run_id=f"{day}-{number}",
                shard=f"{number}/{len(letters)}",
                commit="one",
            )
            for number, letter in enumerate(letters, 1)
            if letter != "-"
        ]
        hour = [replace(run, started=run.started.replace("T12", f"T1{day}")) for run in shards]
        assert report(*hour).run.status == nights[letters]
    *earlier, _ = report(make_run(make_case())).trends.points
    assert list(map(history.point_status, earlier)) == list(nights.values())


def test_a_repeated_shard_clears_a_failure_only_in_a_report_that_lacks_no_shard(
    report, make_case, make_run
):
    def shard(day, number, verdict="pass"):
        case = make_case(f"mlp-dp{2 * number}", verdict)
        return make_run(case, day=day, shard=f"{number}/3", commit="one")

    def statuses():
        *earlier, _ = report(make_run(make_case()), record=False).trends.points
        return list(map(history.point_status, earlier))

    first, failed, third, again = shard(1, 1), shard(1, 2, "fail"), shard(1, 3), shard(2, 2)
    report(first, failed, third)
    report(first, third)
    assert statuses() == ["failed"]
    report(first, again)
    assert statuses() == ["failed", "incomplete"]
    report(first, again, third)
    assert statuses() == ["passed"]


def test_a_run_of_a_few_chosen_cases_is_not_typical_of_its_tier(report, make_case, make_run):
    runs = [("pr", 6), ("full", 20), ("pr", 7), ("pr", 2), ("pr", 5), ("full", 7)]
    for day, (tier, size) in enumerate(runs, 1):
        cases = [make_case(f"mlp-dp{ranks + 2}") for ranks in range(size)]
        points = report(make_run(*cases, day=day, tier=tier)).trends.points
    assert history.are_typical(points) == [True, True, True, False, True, False]


def test_a_failure_is_traced_to_its_first_run_past_runs_that_left_it_out(
    report, make_case, make_run
):
    for day, verdict in enumerate(["fail", "pass", "skip", "error", "skip", "fail"], 1):
        trends = report(make_run(make_case(verdict=verdict), day=day)).trends
    assert trends.failing(0) == Failing(since=3, last_good=1)


def test_an_old_jump_keeps_its_commit(report, store, make_case, make_run):
    for day, error in enumerate([0.002] * 3 + [0.006] * 16, 1):
        history.record(store, history.make_entry(make_run(make_case(error=error), day=day), {}))
    latest = report(make_run(make_case(error=0.006)))
    (jump,) = latest.trends.jumps
    assert (latest.jumps, jump.usual, commits(latest)[jump.since]) == ([], 0.002, "04")


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ([1, 1, 1, 3, 3, 1], [(3, 1, 3)]),
        ([1] * 3 + [3] * 12 + [1, 3], [(3, 1, 3)]),
        ([1, 1, 1, 3, 3, 5], [(3, 1, 3)]),
        ([1] * 3 + [3] * 12 + [9], [(15, 3, 9), (3, 1, 3)]),
        ([1, 1, 1, 9, 1, 1], []),
        ([1, 1, 1, 9, 1, 1, 3], [(6, 1, 3)]),
    ],
    ids=["low-today", "one-low-run", "grew-since", "twice", "went-away", "came-back"],
)
def test_a_jump_keeps_its_size_and_survives_one_low_run(
    report, store, make_case, make_run, errors, expected
):
    runs = [make_run(make_case(error=e / 1000), day=day) for day, e in enumerate(errors, 1)]
    for run in runs[:-1]:
        history.record(store, history.make_entry(run, {}))
    jumps = report(runs[-1]).trends.jumps
    assert [(j.since, round(j.usual * 1000), round(j.error * 1000)) for j in jumps] == expected
    assert [jump.usage for jump in jumps] == pytest.approx([size / 10 for *_, size in expected])


def test_concurrent_writers_lose_nothing(store, make_case, make_run):
    def write(number):
        run = make_run(make_case(), run_id=f"run-{number % 4}")
        history.record(store, history.make_entry(run, {f"score-{number}": 1.0}))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(24)))
    points, warnings = history.read_earlier(store, [history.make_entry(make_run(day=28), {})], 99)
    assert (len(points), warnings) == (4, [])
    assert len({name for (entry,) in points for name in entry.scores}) == 24


def test_a_commit_cannot_name_a_place_outside_the_store(report, store, make_run):
    report(make_run(commit="../../out"))
    assert [path.parent.parent for path in store.parent.rglob("*.json")] == [store]


def test_damaged_files_are_named_and_kept(report, store, make_case, make_run):
    for day in range(1, 6):
        report(make_run(make_case(), day=day))
    paths = sorted(store.glob("*/*.json"))
    damage = [{"started": "noon"}, {"version": 2}, {"outcomes": "?"}, {"usage": []}]
    for path, change in zip(paths, damage, strict=False):
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    latest = report(make_run(make_case()))
    assert commits(latest) == ["05", "20"]
    assert str(paths[3]) in latest.warnings[0]
    assert latest.warnings[3] == "Left out of the history: 1 more files."
    assert all(path.exists() for path in paths)


def test_a_store_that_cannot_be_written_is_refused(report, store, make_run):
    store.touch()
    with pytest.raises(SetupError, match="--no-record"):
        report(make_run())


def test_history_stays_joined_across_renamings(report, tmp_path, make_case, make_run):
    case = make_case("llama-dp2-fp32", error=0.001)
    (tmp_path / "map.toml").write_text('[renames]\nold = "llama-dp2-fp32"')
    old_names = ["old", "llama_dygraph_auto_bs8_fp32_DP2", "dp2-llama", "unrelated"]
    for day, name in enumerate(old_names, 1):
        report(make_run(replace(case, case=name), day=day))
    report(make_run(case, replace(case, case="old", verdict="fail"), day=5))
    latest = report(make_run(make_case(case.case, error=0.008)), renames=tmp_path / "map.toml")
    assert latest.trends.outcomes.tobytes() == b"ppp-pp"
    assert latest.trends.former_names == [sorted(old_names[:3])]
    assert [(jump.case, jump.usual) for jump in latest.jumps] == [(case.case, 0.001)]


JUMPS = {
    "tripled": ([0.002] * 3, 0.006, True),
    "after-one-run": ([0.002], 0.006, True),
    "from-zero": ([0.0] * 3, 0.006, True),
    "still-new": ([0.002] * 4 + [0.006], 0.006, True),
    "past-a-nan": ([0.002, math.nan], 0.006, True),
    "now-usual": ([0.002] * 8 + [0.006] * 6, 0.006, False),
    "first-run": ([], 0.009, False),
    "small-rise": ([0.002] * 3, 0.003, False),
    "fell": ([0.006] * 3, 0.001, False),
    "always-zero": ([0.0] * 3, 0.0, False),
    "far-below-the-bound": ([1e-6] * 3, 1e-4, False),
    "always-scattered": ([0.001, 0.005, 0.002, 0.004, 0.001], 0.005, False),
}


@pytest.mark.parametrize(("past", "now", "flagged"), JUMPS.values(), ids=list(JUMPS))
def test_a_jump_is_flagged(report, store, make_case, make_run, past, now, flagged):
    for day, error in enumerate(past, 1):
        history.record(store, history.make_entry(make_run(make_case(error=error), day=day), {}))
    jumps = report(make_run(make_case(error=now))).jumps
    assert [(jump.bound, jump.error) for jump in jumps] == [("gradient", now)] * flagged


def test_failures_and_tighter_tolerances_are_not_jumps(report, make_case, make_run):
    report(make_run(make_case(), day=1))
    assert not report(make_run(make_case(verdict="fail", error=0.5), day=2)).jumps
    assert not report(make_run(make_case(usage={"gradient": 0.9}), day=3), record=False).jumps
    assert report(make_run(make_case(error=0.009), day=4)).jumps, "the failure is not the usual"


def test_other_seeds_count_only_when_there_are_several(report, make_case, make_run):
    flagged = []
    for seed in (1, 2, 3):
        report(make_run(make_case(), day=seed, seed=seed))
        flagged.append(bool(report(make_run(make_case(error=0.009)), record=False).jumps))
    assert flagged == [False, False, True]
