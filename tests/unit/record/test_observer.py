"""The observer records any loop, and reads its hyperparameters from the live objects."""

from pathlib import Path

import numpy as np
import pytest

from ampcheck.cases.description import OBSERVABLE_TRAITS
from ampcheck.launch import Job
from ampcheck.record.hyperparameters import Amp, Clip, ScalerSettings
from ampcheck.record.trace import Trace

LOOPS = Path(__file__).with_name("observed_on_ranks.py")


@pytest.fixture(scope="module")
def traces(launcher, tmp_path_factory):
    (records,) = launcher.run(Job(f"{LOOPS}:optimizers", {}, 1, tmp_path_factory.mktemp("loops")))
    return {name: Trace.from_records([record]) for name, record in records.items()}


def test_state_of_any_name_and_buffers_are_recorded(traces):
    trace = traces["momentum"]
    assert trace.state_roles == ("weight", "master", "velocity")
    assert trace.role("velocity")["0.weight"].steps == [1, 2]
    assert trace.role("buffer")["calls"].values.ravel().tolist() == [0, 1, 2]


def test_the_scaler_and_the_casting_state_are_recorded(traces):
    trace = traces["momentum"]
    assert trace.setup.scaler == ScalerSettings(8, True, 1, 4, 1, 0.5)
    assert (trace.ranks[0].scales, trace.setup.amp) == ([8, 32], Amp("fp16", "O1"))
    assert traces["adamw"].setup.scaler is None


def test_a_parameter_s_own_options_take_priority(traces):
    trace = traces["momentum"]
    plain, own = trace.setup.rules["1.weight"], trace.setup.rules["1.bias"]
    assert plain.settings == {"momentum": 0.7, "use_nesterov": 1, "rescale_grad": 1, "l2": 0.01}
    assert (plain.clip, plain.l1) == (Clip("value", 2, -2), 0)
    assert (own.clip, own.l1, own.settings["l2"]) == (None, 0.3, 0)
    np.testing.assert_allclose(trace.rates("1.bias", [0, 1]), [0.05, 0.025])


def test_groups_have_their_own_settings_and_norms(traces):
    first, second = (traces["adamw"].setup.rules[name] for name in ("0.bias", "1.weight"))
    assert (first.settings["beta1"], first.weight_decay, first.lr_factor) == (0.5, 0.01, 0.1)
    assert (second.settings["beta1"], second.weight_decay, second.lr_factor) == (0.9, 0, 1)
    assert first.clip.limit == second.clip.limit == 3
    assert first.clip != second.clip


def test_a_missing_private_name_loses_only_its_evidence(traces):
    trace = traces["renamed"]
    assert list(trace.missing) == ["state"]
    assert "ampcheck needs updating" in trace.missing["state"]
    assert "Renamed._accumulators" in trace.missing["state"]
    assert trace.role("gradient")["0.weight"].steps == [0, 1]


def test_a_subgrid_is_the_same_under_any_layout_and_keeps_the_whole_norm(launcher, tmp_path):
    weights = Trace.from_records(launcher.run(Job(f"{LOOPS}:samples", {}, 2, tmp_path))).role(
        "weight"
    )
    whole = np.random.default_rng(0).normal(size=(67, 45)).astype("float32")
    assert 25 < weights["R"].values.size <= 100
    assert np.isin(weights["R"].values, whole).all()
    for series in weights.values():
        np.testing.assert_array_equal(series.values, weights["R"].values)
        np.testing.assert_allclose(series.norms(), np.linalg.norm(whole), rtol=1e-6)


def test_a_tensor_is_recorded_though_a_rank_s_shard_of_it_is_empty(launcher, tmp_path):
    trace = Trace.from_records(launcher.run(Job(f"{LOOPS}:empty_shard", {}, 2, tmp_path)))
    assert trace.role("weight")["row"].values.shape == (1, 1, 45)


def test_a_model_s_traits_are_observed(launcher, tmp_path, traces):
    assert traces["momentum"].setup.traits & set(OBSERVABLE_TRAITS) == {"biased_linear"}
    (observed,) = launcher.run(Job(f"{LOOPS}:traits", {}, 1, tmp_path))
    assert {"rows=1", "rows=4"} < set(observed[0])
    by_layer = [[trait for trait in traits if "=" not in trait] for traits in observed]
    assert by_layer == [
        ["biased_linear"],
        ["fp32_norm"],
        ["biased_linear", "rnn"],
        ["scalar_parameter"],
        ["convolution", "frozen_parameters"],
        [],
    ]
    assert set().union(*by_layer) == set(OBSERVABLE_TRAITS)


def test_any_layer_whose_fused_norm_gathers_the_batch_is_noted(launcher, tmp_path):
    assert launcher.run(Job(f"{LOOPS}:norms", {}, 2, tmp_path)) == [["fused"]] * 2
