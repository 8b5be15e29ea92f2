"""A replay that shares its passes among idle cores gives the same bits as one process."""

from dataclasses import replace

import pytest

from ampcheck import codec
from ampcheck.cases.case import parse_case
from ampcheck.cases.model_refs import MODELS
from ampcheck.cases.recipe import Recipe, RunSpec
from ampcheck.launch import locks
from ampcheck.running import replays
from ampcheck.running.case_references import CaseReferences
from ampcheck.running.runs import Runs


@pytest.mark.parametrize("name", ["relunet-fp16-O1", "mlp-bf16-O2-dropout"])
@pytest.mark.parametrize(("draws", "noisy_steps"), [(1, range(5)), (4, [1, 3])])
def test_the_number_of_cores_does_not_change_the_result(
    launcher, tmp_path, monkeypatch, name, draws, noisy_steps
):
    case, runs = parse_case(name), Runs(launcher, tmp_path / "scratch")
    spec = RunSpec(case, Recipe.of(case, steps=5), MODELS[case.model].source)
    spec = CaseReferences(runs, tmp_path, spec, {}).spec
    trace = runs.fresh(spec, tmp_path)
    noise = replays.extra_noise(trace, case, noisy_steps, seed=1, draws=draws)
    orders = replays.replay(trace, replays.replayed_steps(trace), noise)
    spec = replace(spec, case=case.in_fp32(), is_baseline=True, replay=orders)

    def replayed(idle_cores):
        monkeypatch.setattr(locks, "idle_cores", lambda: idle_cores)
        logs = tmp_path / f"with{idle_cores}"
        (record,) = runs.records(spec, logs)
        assert len(list(logs.glob("rank*.log"))) == 1 + min(idle_cores, draws)
        assert all(draw.tensors["raw"] for draw in record.noisy)
        return codec.encode(record)

    assert replayed(0) == replayed(2)
