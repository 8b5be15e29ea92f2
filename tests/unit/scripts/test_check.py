"""`ampcheck check` on real scripts. Each trains several networks, so that tests share its runs."""

import contextlib
import io
import itertools
import json
from pathlib import Path

import pytest

from ampcheck.cli import main
from ampcheck.launch import RankFailure
from ampcheck.scripts.launching import ScriptLauncher
from ampcheck.scripts.orders import OWN_CRASH

LOOPS = Path(__file__).with_name("loops.py")
LATE_FAULTS = LOOPS.with_name("late_faults.py")

HEALTHY = ("healthy", "O2", "accumulating", "cleared-first", "validating", "unscaled-then-clipped")
ON_ONE_RANK = {
    "raw-step": ("loop/still-scaled", "optimizer.step()"),
    "clip-scaled": ("loop/clipped-while-scaled", "clip_grad_norm_"),
    "loss-unscaled": ("loop/loss-not-scaled", "backward()"),
    "no-scaler": ("loop/no-scaler", "scaler.step"),
    "default-dtype": ("loop/no-scaler", "scaler.step"),
    "never-cleared": ("loop/not-cleared", "backward()"),
    "uncleared-after-overflow": ("loop/not-cleared", "backward()"),
    "cleared-before-step": ("loop/cleared-before-step", "scaler.step"),
    "cleared-in-accumulation": ("loop/cleared-while-accumulating", "backward()"),
    "double-update": ("loop/updated-twice", "scaler.update()"),
    "new-scaler": ("loop/new-scaler", "GradScaler("),
    "other-scaler": ("loop/other-scaler", "scaler.step"),
    "step-twice": ("loop/stepped-twice", "optimizer.step()"),
    "pure-bf16": ("updates/rounded-away", "scaler.step"),
    "left-out": ("loop/not-in-optimizer", "scaler.step"),
    "old-network": ("loop/no-gradients", "scaler.step"),
    "eval-mode": ("loop/eval-mode", "backward()"),
    "forward-outside": ("loop/amp-off", "auto_cast("),
    "zero-rate": ("loop/rate-is-zero", "scaler.step"),
    "hand-clipped": ("gradients/mismatch", "backward()"),
    "nested": ("scaling/schedule", "backward()"),
    "two-dtypes": ("loop/two-dtypes", "auto_cast("),
    "half-average": ("updates/average-stuck", "0.999 * average"),
    "average-in-state-dict": ("updates/average-stuck", "paddle.assign"),
}
ON_TWO_RANKS = {
    "dp-bypassed": ("loop/not-synchronised", "backward()"),
    "same-rows": ("loader/not-a-partition", "backward()"),
    "same-local-rows": ("loader/not-a-partition", "backward()"),
    "seeds": ("loop/replicas-start-apart", "backward()"),
}


def check(folder, *words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        options = ["--json", "--device", "cpu", "--results", folder, "--steps", 290]
        status = main(["check", *map(str, (*options, *words))])
    return status, json.loads(output.getvalue())


def codes(verdict):
    return [f"{finding['check']}/{finding['kind']}" for finding in verdict["findings"]]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return tmp_path_factory.mktemp("results")


@pytest.fixture(scope="module")
def one_rank(results):
    names = [*HEALTHY, "unseeded", *ON_ONE_RANK, "fit", "gan", "endless"]
    status, verdicts = check(results, "-n", 1, LOOPS, *names)
    assert status == 1
    names.insert(-1, "gan's judge")
    return dict(zip(names, verdicts, strict=True))


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    names = ["unseeded-data-parallel", *ON_TWO_RANKS, "stage-2"]
    _, verdicts = check(tmp_path_factory.mktemp("two"), "--overflow", LOOPS, *names)
    return dict(zip(names, verdicts, strict=True))


@pytest.fixture(scope="module")
def late(tmp_path_factory):
    names = ["skipping", "clipped-weights", "short", "warm-up", "cool-down", "all-skipped"]
    names += ["nan-gradients", "bf16-nan-gradients", "nan-loss"]
    _, verdicts = check(tmp_path_factory.mktemp("late"), "-n", 1, LATE_FAULTS, *names)
    return dict(zip(names, verdicts, strict=True))


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    script = LOOPS.with_name("deep_network.py")
    words = "-n", 1, "--steps", 46, script, 1, 1.125, "average", "gaps", "late"
    return check(tmp_path_factory.mktemp("deep"), *words)[1]


@pytest.mark.parametrize("name", [*HEALTHY, "unseeded", "fit", "gan", "gan's judge"])
def test_a_healthy_loop_passes_against_its_own_fp32_reference(one_rank, name):
    verdict = one_rank[name]
    assert (verdict["verdict"], codes(verdict)) == ("pass", [])
    assert {"gradients", "updates", "reduction", "AMP is on"} <= set(verdict["checks_run"])
    assert 0 < verdict["errors"]["gradient"] < 0.2


@pytest.mark.parametrize("name", [*ON_ONE_RANK, *ON_TWO_RANKS])
def test_a_mistake_is_the_first_finding_and_names_its_line(request, name):
    verdict = request.getfixturevalue("one_rank" if name in ON_ONE_RANK else "two_ranks")[name]
    code, text = (ON_ONE_RANK | ON_TWO_RANKS)[name]
    assert (verdict["verdict"], codes(verdict)[0]) == ("fail", code)
    file, line = verdict["findings"][0]["facts"]["line"].split(":")
    assert file == LOOPS.name
    assert text in LOOPS.read_text().splitlines()[int(line) - 1]


def test_a_stuck_average_is_told_by_its_cause(one_rank):
    assert "rounded away" in one_rank["half-average"]["findings"][0]["message"]
    assert "save_dtype" in one_rank["average-in-state-dict"]["findings"][0]["message"]


def test_the_factor_is_in_the_message(one_rank):
    assert "still 1024 times too large" in one_rank["raw-step"]["findings"][0]["message"]


@pytest.mark.parametrize(
    ("name", "code", "step"),
    [
        ("nan-gradients", "scaling/stuck", 9),
        ("bf16-nan-gradients", "scaling/not-finite", 4),
        ("nan-loss", "loss/not-finite", 52),
    ],
)
def test_a_late_fault_fails_at_the_step_where_it_begins(late, name, code, step):
    verdict = late[name]
    assert verdict["verdict"] == "fail"
    assert codes(verdict)[:2] == ["culprit/nan", code]
    assert [finding["step"] for finding in verdict["findings"][:2]] == [step, step]
    culprit = verdict["culprit"]
    expected = ("scale", "forward", False) if name == "nan-loss" else ("Spoiled", "backward", True)
    assert (culprit["op"], culprit["direction"], culprit["is_amp"]) == expected


def test_a_scaler_that_skips_now_and_then_passes(late):
    scales = late["skipping"]["loss_scales"]
    assert sum(new < old for old, new in itertools.pairwise(scales)) >= 3
    assert late["skipping"]["verdict"] == "pass"


def test_updates_are_compared_until_the_script_changes_the_weights(late):
    verdict = late["clipped-weights"]
    assert (verdict["verdict"], "update" in verdict["usage"]) == ("pass", True)


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("short", "--steps"),
        pytest.param("warm-up", "Turn AMP on", id="warm-up"),
        ("cool-down", "5 of 8 steps ran without"),
        ("all-skipped", "Run more steps, start from a lower loss scale"),
    ],
)
def test_a_run_that_proves_too_little_says_what_would_settle_it(late, name, cure):
    assert late[name]["verdict"] == "inconclusive"
    assert cure in late[name]["findings"][0]["message"]


def test_a_reference_run_that_fails_is_named_with_its_log(tmp_path):
    status, (verdict,) = check(tmp_path, "-n", 1, LATE_FAULTS, "in-{run}", "healthy")
    assert (status, verdict["verdict"]) == (3, "inconclusive")
    (finding,) = verdict["findings"]
    assert "the fp32 run failed: rank 0 raised OSError" in finding["message"]
    assert str(Path(verdict["log_dir"], "fp32")) in finding["message"]


@pytest.mark.parametrize("is_on_a_rank", [True, False])
def test_a_crash_of_our_own_is_not_blamed_on_the_script(tmp_path, monkeypatch, is_on_a_rank):
    frame = '  File "/lib/ampcheck/scripts/watcher.py", line 1, in _forward'

    def crash(*_):
        if is_on_a_rank:
            raise RankFailure("raised", [0], "", f"{frame}\n", facts={"exception": OWN_CRASH})
        raise KeyError("frame")

    monkeypatch.setattr(ScriptLauncher, "run", crash)
    status, (verdict,) = check(tmp_path, "-n", 1, LOOPS)
    message = verdict["findings"][0]["message"]
    assert (status, codes(verdict)) == (3, ["run/internal-error"])
    assert "a bug in ampcheck" in message
    assert (frame if is_on_a_rank else "scripts/checking.py") in message


def test_a_known_bug_that_spoils_the_training_fails_with_its_workaround(one_rank, two_ranks):
    for verdict, bug in (
        (one_rank["nested"], "nested-autocast-leaks-dtype"),
        (two_ranks["stage-2"], "main-grad-not-unscaled"),
    ):
        assert (verdict["verdict"], verdict["findings"][0]["known_bug"]) == ("fail", bug)
        assert "Workaround: " in verdict["notes"][0]


def test_pinned_outputs_make_a_deep_network_conclusive_and_show_a_small_error(deep):
    healthy, wrong = deep[:2]
    assert (healthy["verdict"], wrong["verdict"]) == ("pass", "fail")
    assert healthy["bounds"]["pinned"] < 0.125 < healthy["bounds"]["systematic"]
    assert "pinned" in wrong["findings"][-1]["message"]


@pytest.mark.parametrize(("index", "step"), [(3, 3), (4, 11)], ids=["gaps", "late"])
def test_pinned_outputs_show_a_gradient_that_is_wrong_at_only_some_steps(deep, index, step):
    (finding,) = deep[index]["findings"][-1:]
    assert (deep[index]["verdict"], finding["kind"], finding["step"]) == ("fail", "mismatch", step)
    assert "pinned" in finding["message"]


def test_pinned_outputs_tell_a_wrong_direction_from_rounding_between_them(tmp_path):
    script = LOOPS.with_name("deep_network.py")
    _, (steep, wrong) = check(tmp_path, "-n", 1, script, "steep", "rows")
    assert (steep["verdict"], steep["errors"]["pinned"] > 0.1) == ("pass", True)
    assert (wrong["verdict"], codes(wrong)) == ("fail", ["gradients/mismatch"])
    assert "direction is off" in wrong["findings"][0]["message"]


def test_a_script_that_exits_without_its_records_does_not_pass(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import os\nimport paddle\nos._exit(0)\n")
    status, (verdict,) = check(tmp_path, "-n", 1, script)
    assert (status, codes(verdict)) == (1, ["run/died"])
    assert "Use sys.exit" in verdict["findings"][0]["message"]


def test_a_network_under_jit_is_judged_like_any_other(tmp_path):
    script, forms = LOOPS.with_name("compiled_network.py"), ("whole", "parts", "wrong", "blocked")
    _, verdicts = check(tmp_path, "-n", 1, "--steps", 32, script, *forms)
    assert [(verdict["verdict"], codes(verdict)[:1]) for verdict in verdicts] == [
        ("pass", []),
        ("pass", []),
        ("fail", ["gradients/mismatch"]),
        ("inconclusive", ["loop/amp-off"]),
    ]


def test_rounding_in_the_forward_pass_is_not_blamed_for_an_error_with_pinned_outputs(deep):
    assert codes(deep[1]) == ["gradients/mismatch", "gradients/systematic"]
    assert codes(deep[4]) == ["gradients/mismatch"]


def test_a_mistake_that_harms_no_gradient_leaves_the_gradients_fully_checked(deep):
    assert codes(deep[2]) == ["updates/average-stuck"]
    assert "pinned" in deep[2]["bounds"]


def test_micro_batches_are_summed(one_rank):
    assert "accumulation" in one_rank["accumulating"]["checks_run"]


def test_all_ranks_skip_an_overflow_that_is_planted_on_one(two_ranks):
    verdict = two_ranks["unseeded-data-parallel"]
    assert (verdict["verdict"], verdict["loss_scales"][:3]) == ("pass", [1024, 1024, 512])
    assert "planted overflow" in verdict["checks_run"]


def test_it_is_an_ordinary_run_with_each_run_s_output_apart(one_rank, results, command):
    assert command("report", "--check", results).returncode == 1
    logs = Path(one_rank["raw-step"]["log_dir"])
    assert {path.name for path in logs.iterdir()} >= {"script", "fp32", "noisy"}


def test_a_crash_names_its_cause_and_none_of_our_frames(tmp_path):
    status, (verdict,) = check(tmp_path, "-n", 1, LOOPS, "no-update")
    assert (status, codes(verdict)) == (1, ["loop/not-updated", "run/raised"])
    assert "ampcheck/scripts/" not in verdict["findings"][1]["message"]


def test_a_crash_between_steps_shows_none_of_our_frames_either(tmp_path):
    status, (verdict,) = check(tmp_path, "-n", 1, LOOPS, "raises-later")
    assert (status, codes(verdict)[0]) == (1, "run/raised")
    message = verdict["findings"][0]["message"]
    assert ("loops.py" in message, "on_rank.py" in message) == (True, False)


def test_the_steps_before_an_exit_on_nan_are_judged(tmp_path):
    status, (verdict,) = check(tmp_path, LOOPS, "exits-on-nan")
    first = next(found for found in verdict["findings"] if found["kind"] == "not-finite")
    assert (status, verdict["verdict"], first["check"], first["step"]) == (1, "fail", "loss", 4)
    assert "then stopped: rank" in first["message"]
    assert "updates" in verdict["checks_run"]


def test_the_consequences_of_a_mistake_are_marked(two_ranks):
    cause, *others = two_ranks["dp-bypassed"]["findings"]
    assert "follows" not in cause["facts"]
    assert {other["facts"].get("follows") for other in others} == {"loop/not-synchronised"}


def test_a_script_that_never_steps_does_not_pass_and_no_earlier_log_is_lost(tmp_path):
    (script := tmp_path / "idle.py").write_text("print('hello')")
    (logs := tmp_path / "logs" / "script").mkdir(parents=True)
    (logs / "rank0.log").write_text("earlier")
    (tmp_path / "aside").mkdir()
    results = tmp_path / "aside" / ".." / "results"
    status, (verdict,) = check(results, "--log-dir", logs.parent, script)
    assert (status, codes(verdict)) == (3, ["run/no-steps"])
    assert (logs / "rank0.log.1").read_text() == "earlier"
    assert "hello" in (logs / "rank0.log").read_text()


def test_an_endless_loop_that_drops_every_loss_is_stopped_and_fails(tmp_path):
    status, (verdict,) = check(tmp_path, "-n", 1, LOOPS, "drops_every_loss")
    assert (status, codes(verdict)) == (1, ["culprit/nan", "loss/not-finite"])


def test_an_endless_script_is_stopped_without_running_its_handlers(one_rank):
    verdict = one_rank["endless"]
    assert "updates" in verdict["checks_run"]
    assert "saving over" not in Path(verdict["log_dir"], "script", "rank0.log").read_text()


def test_a_script_that_never_turns_mixed_precision_on_is_inconclusive(one_rank):
    verdict = one_rank["endless"]
    assert (verdict["verdict"], codes(verdict)) == ("inconclusive", ["run/no-evidence"])
    assert "never turns AMP on" in verdict["findings"][0]["message"]


@pytest.mark.parametrize("words", [("--steps", 0), ("--steps", 1, "--overflow")])
def test_too_few_steps_are_refused(command, words):
    done = command("check", *words, LOOPS)
    assert (done.returncode, "must be" in done.stderr) == (2, True)
