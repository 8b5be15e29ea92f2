"""Runs with a folder of checkpoints, on real ranks that are really killed."""

from dataclasses import replace

import pytest

from ampcheck.cases.orders import LongRun
from ampcheck.launch import RankFailure
from ampcheck.running.runner import Runner
from ampcheck.settings import load_settings

DIE_WHILE_PADDLE_WRITES = """
    whole = paddle.save

    def save(state, path, **options):
        whole(state, path, **options)
        if "/12/" in path and path.endswith("1_0.distcp"):
            os.truncate(path, 100)
            os.kill(os.getpid(), signal.SIGKILL)

    paddle.save = save
"""
DIE_WHILE_IT_IS_COPIED = """
    from ampcheck.train import checkpoint_store

    whole = checkpoint_store._copy

    def copy(source, target):
        if "-step18-" in target.name and target.name.endswith(".distcp"):
            target.write(source.read(100))
            target.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        return whole(source, target)

    checkpoint_store._copy = copy
"""


def long_run(bench, name, steps, every):
    orders = LongRun(str(bench.folder / "checkpoints"), every)
    return replace(bench.spec(name, steps=steps), checkpoint=orders)


def contents(bench):
    files = (bench.folder / "checkpoints").glob("*/**/*")
    return {path: path.read_bytes() for path in files if path.is_file()}


def saved_steps(folder):
    names = (path.parent.name for path in folder.glob("*/manifest.json"))
    return sorted(int(name.split("-")[-2].removeprefix("step")) for name in names)


def test_a_run_survives_kills_during_saves(bench):
    spec = long_run(bench, "mlp-dp2-zero1-fp16-O2-loader-dropout", steps=24, every=6)
    for sabotage, complete in (DIE_WHILE_PADDLE_WRITES, [6]), (DIE_WHILE_IT_IS_COPIED, [6, 12]):
        bench.sabotage(sabotage)
        with pytest.raises(RankFailure, match="SIGKILL"):
            bench.train(spec)
        assert saved_steps(bench.folder / "checkpoints") == complete
    left = contents(bench)

    bench.sabotage("")
    bench.progress.clear()
    trace = bench.train(spec)

    from_six, half_written, from_twelve = bench.notices
    assert "resuming after 6 of 24 steps" in from_six
    assert "-step18-" in half_written
    assert "half-written" in half_written
    assert "resuming after 12 of 24 steps" in from_twelve
    assert bench.progress[0].endswith("step 13/24")
    assert left.items() <= contents(bench).items()
    twin = bench.unbroken(spec)
    assert (trace.losses, trace.validation_loss) == (twin.losses, twin.validation_loss)
    assert trace.ranks[0].scales == twin.ranks[0].scales
    for role in ("weight", "master", "moment2", "gradient"):
        for name, series in twin.role(role).items():
            assert (trace.role(role)[name].values == series.values).all()


def test_a_finished_run_is_made_longer_without_training_its_baseline_again(bench):
    folder = bench.folder / "checkpoints"

    def judge(steps):
        settings = load_settings(bench.folder, {"steps": steps})
        orders = LongRun(str(folder), every=20)
        runner = Runner(bench.runs, settings, bench.folder / "logs", checkpoint=orders)
        return runner.judge(bench.spec("mlp-bf16-O2").case)

    short = judge(21)
    bench.progress.clear()
    longer = judge(23)

    assert (short.verdict, longer.verdict) == ("pass", "pass")
    assert longer.losses[:21] == short.losses
    assert saved_steps(folder) == [20, 21, 23]
    assert bench.progress == [
        f"{run}: step {step}/23" for run in ("mlp-fp32", "mlp-bf16-O2") for step in (22, 23)
    ]


def test_another_seed_or_an_edited_model_starts_afresh(bench):
    spec = long_run(bench, "mlp-fp32", steps=2, every=None)
    bench.train(spec)
    assert saved_steps(bench.folder / "checkpoints") == [1, 2]

    bench.train(replace(spec, recipe=replace(spec.recipe, seed=1)))
    assert "foreign, with seed=0 where this run has 1" in bench.notices[0]
    with (bench.folder / "model.py").open("a") as file:
        file.write("# edited\n")
    trace = bench.train(spec)
    assert any("foreign, with model=" in notice for notice in bench.notices)
    assert not trace.ranks[0].probes.checkpoint


def test_a_finished_run_starts_afresh_once_a_file_that_it_imports_has_changed(bench):
    bench.sabotage("import helper")
    (bench.folder / "helper.py").write_text("WIDTH = 1")
    spec = long_run(bench, "mlp-fp32", steps=2, every=None)
    bench.train(spec)
    assert bench.train(spec).ranks[0].probes.checkpoint

    (bench.folder / "helper.py").write_text("WIDTH = 22")
    assert not bench.train(spec).ranks[0].probes.checkpoint
    assert "foreign, with import helper=" in bench.notices[-1]
