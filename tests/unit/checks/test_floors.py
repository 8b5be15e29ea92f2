"""Bounds that come from the run: spoiled copies of real evidence, and a few real awkward models."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest

from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import ModelRef
from ampcheck.checks import systematic
from ampcheck.checks.evidence import Pinned
from ampcheck.checks.floors import rounds_its_loss
from ampcheck.checks.review import run_checks, sample_requests
from ampcheck.checks.verdict import Verdict
from ampcheck.running.references import add_requested_samples
from ampcheck.running.runner import Runner
from ampcheck.running.runs import Runs
from ampcheck.scripts.script_references import ScriptReferences
from ampcheck.settings import Settings

UP = "block0.up.weight"
MODELS = """
import paddle
from paddle import nn

import ampcheck


class Odd(nn.Layer):
    def __init__(self, middle):
        super().__init__()
        self.up, self.middle, self.head = nn.Linear(8, 16), middle, nn.Linear(16, 4)
        self.register_buffer("mean", paddle.ones([16]))

    def forward(self, x):
        hidden = self.up(x)
        self.mean.set_value((0.9 * self.mean + 0.1 * hidden.mean(0)).astype(self.mean.dtype))
        return self.head(self.middle(hidden))


class Variance(nn.Layer):
    def forward(self, x):
        x = 20 * x
        return x * paddle.rsqrt((x * x).mean(-1, keepdim=True))


class Clamped(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(32, 32, bias_attr=False), nn.BatchNorm1D(32)

    def forward(self, x):
        return nn.functional.relu6(3 * self.norm(self.linear(x)) + x)


def batch(rng, shape=(64, 8)):
    inputs = rng.normal(size=shape).astype("float32")
    return inputs, inputs[:, :4].argmax(axis=1)


def model(name, middle, **more):
    return ampcheck.Model(name, lambda _: Odd(middle()), batch, nn.CrossEntropyLoss(), **more)


def nadam(network):
    return paddle.optimizer.NAdam(0.01, parameters=network.parameters())


chaos = model("chaos", lambda: lambda x: paddle.sin(3000 * x))
variance = model("variance", Variance)
normed = model("normed", lambda: nn.BatchNorm1D(16))
ruleless = model("ruleless", nn.ReLU, optimizer=nadam)
clamped = ampcheck.Model(
    "clamped",
    lambda _: nn.Sequential(nn.Linear(32, 32), *(Clamped() for _ in range(4)), nn.Linear(32, 4)),
    lambda rng: batch(rng, (32, 32)),
    nn.CrossEntropyLoss(),
    learning_rate=1e-3,
)
"""


@pytest.fixture(scope="module")
def judge(launcher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    (file := folder / "odd_models.py").write_text(MODELS)
    runner = Runner(Runs(launcher, folder / "scratch"), Settings(seed=1), folder / "logs")
    return lambda name, dtype, level, *features: runner.judge(
        Case(name, dtype=dtype, level=level, features=frozenset(features)),
        ModelRef(name, f"{file}:{name}", frozenset()),
    )


def scale(exhibit, name, factor, rows=slice(None)):
    for role in ("raw", "gradient"):
        exhibit.trace.role(role)[name].values[rows] *= factor


@pytest.mark.parametrize(("key", "error"), [("split", 0.03), ("scaled", 0.005), ("split", -0.03)])
def test_a_gradient_that_is_slightly_off_at_every_step(exhibit, key, error):
    scale(spoiled := exhibit(key), UP, 1 + error)
    finding = spoiled.finding("gradients/systematic")
    assert finding.parameter == UP
    assert finding.facts["error"] == pytest.approx(abs(error), rel=0.2)
    assert finding.facts["floor"] < finding.facts["bound"] < abs(error)


def test_a_fault_of_one_step_is_doubted_and_stands_unless_noise_does_the_same(split):
    assert sample_requests(split.evidence) == {}
    scale(split, UP, 1.15, rows=9)
    assert sample_requests(split.evidence) == {"steps": [9]}
    assert split.place("gradients/mismatch") == (9, UP)
    assert "gradients/systematic" not in split.codes()
    flipped = copy.deepcopy(split.evidence.noisy[0])
    split.values("raw", UP, 9, flipped)[:] *= 1.15
    split.swap(extra_noisy=[split.evidence.noisy[0]])
    assert split.place("gradients/mismatch") == (9, UP)
    split.swap(extra_noisy=[flipped])
    assert "gradients/mismatch" not in split.codes()
    split.swap(bounds={**split.evidence.bounds, "gradient": 0.1, "gradient_floors": 0})
    assert split.finding("gradients/mismatch").facts["bound"] == 0.1


def test_a_large_flip_counts_at_a_step_where_every_draw_has_a_smaller_one(split):
    scale(split, UP, 1.25, rows=9)
    usual, large = (copy.deepcopy(split.evidence.noisy[0]) for _ in range(2))
    for draw, factor in ((usual, 1.11), (large, 1.25)):
        draw.tensors["raw"][UP] = draw.role("raw")[UP].at([9])
        draw.role("raw")[UP].values[:] *= factor
    split.swap(extra_noisy=[usual] * 3)
    assert split.place("gradients/mismatch") == (9, UP)
    split.swap(extra_noisy=[usual] * 3 + [large])
    assert "gradients/mismatch" not in split.codes()


def test_noise_that_is_not_finite_lifts_no_bound(split):
    split.evidence.noisy[0].role("raw")[UP].values[:] = np.inf
    scale(split, UP, 2)
    assert {"gradients/mismatch", "gradients/systematic"} <= set(split.codes())


def test_a_half_run_without_its_floor_is_no_pass(split):
    split.swap(noisy=())
    assert "noisy replay" in split.finding("run/no-evidence").message


def rerun_as_script(exhibit, draws, pinned=None, **more):
    """Its extra samples are `draws`, then smooth ones. Returns how many reruns it asked for."""
    exhibit.make_script()
    waiting, seeds = iter(draws), []

    def rerun(_training, seed, _last_step):
        seeds.append(seed)
        return next(waiting, exhibit.evidence.noisy[0])

    evidence = exhibit.evidence
    reruns = SimpleNamespace(
        can_pin=lambda _: not evidence.run.has("static"),
        extra_noisy=rerun,
        pinned=pinned or {},
        **more,
    )
    references = ScriptReferences(evidence.run, evidence.trace, evidence.bounds, reruns, 0)
    exhibit.evidence = add_requested_samples(evidence, references)
    assert len(set(seeds)) == len(seeds)
    return len(seeds)


def test_a_clear_script_is_not_rerun(split):
    assert rerun_as_script(split, []) == 0


def test_a_smooth_script_fails_on_a_gradient_that_is_off_at_half_of_the_steps(split):
    scale(split, UP, 1.7, rows=slice(0, None, 4))
    scale(split, UP, 0.3, rows=slice(2, None, 4))
    assert 0 < rerun_as_script(split, []) < 10
    assert split.place("gradients/mismatch") == (0, UP)
    assert not split.finding("gradients/mismatch").inconclusive


def test_an_error_at_most_steps_is_no_flip_and_gets_few_reruns(split):
    scale(split, UP, 1.7, rows=slice(0, None, 3))
    scale(split, UP, 0.3, rows=slice(1, None, 3))
    assert rerun_as_script(split, []) == 2
    assert not split.finding("gradients/mismatch").inconclusive


@pytest.mark.parametrize(
    ("factor", "rows", "expected"),
    [(3, slice(None), True), (3, slice(0, None, 4), False), (1.1, slice(None), False)],
)
def test_only_a_gross_error_at_most_steps_needs_no_extra_noise(split, factor, rows, expected):
    for rank in split.ranks:
        rank.computed[:] = [(0, "cross-entropy", "", "fp32")]
    scale(split, UP, factor, rows)
    assert systematic.is_far_off(split.evidence) == expected


def pin_under_heavy_noise(exhibit):
    """Hide UP's gradient in the free run. The real replay stands in for a pinned one."""
    values = exhibit.evidence.noisy[0].role("raw")[UP].values
    values[::2] *= 3
    values[1::2] *= -1
    assert "pinned" in sample_requests(exhibit.evidence)
    exhibit.swap(pinned=Pinned(exhibit.trace, exhibit.evidence.replay, []))


def test_a_pinned_replay_proves_a_hidden_gradient_and_gets_noise_only_for_an_error(split):
    pin_under_heavy_noise(split)
    assert (split.codes(), sample_requests(split.evidence)) == ([], {})
    scale(split, UP, 1.04)
    assert "pinned" in split.finding("gradients/systematic").message
    assert sample_requests(split.evidence) == {"pinned": []}


def test_a_pinned_error_is_inconclusive_if_its_noisy_rerun_fails(split):
    scale(split, UP, 1.04)
    pin_under_heavy_noise(split)
    split.swap(pinned=None)
    pinned = {"pinned": {0: split.evidence.replay}, "with_outputs": {0: split.trace}}
    rerun_as_script(split, [], pinned_noisy={}, failures={0: "it crashed"}, **pinned)
    assert "it crashed" in split.finding("run/no-evidence").message
    assert "gradients/systematic" not in split.codes()


@pytest.mark.parametrize(("features", "codes"), [((), ["run/no-evidence"]), (("static",), [])])
def test_a_failed_pinned_rerun_is_no_pass_unless_the_script_cannot_be_pinned(
    split, features, codes
):
    values = split.evidence.noisy[0].role("raw")[UP].values
    values[::2] *= 1.05
    values[1::2] *= 0.95
    split.claim(features=frozenset(features))
    rerun_as_script(split, [], failures={0: "the pinned run failed"})
    verdict = Verdict("train.py", "pass")
    run_checks([systematic.check], split.evidence, verdict)
    assert [finding.code for finding in verdict.findings] == codes
    assert all("the pinned run failed" in finding.message for finding in verdict.findings)


def test_a_pinned_gradient_that_points_elsewhere_is_not_proved(split):
    pin_under_heavy_noise(split)
    values = split.trace.role("raw")[UP].values
    values += 0.5 * np.roll(values, 1, axis=-1)
    assert "gradients/no-proof" in split.codes()


def test_a_script_is_rerun_until_noise_flips_the_same_unit(split):
    scale(split, UP, 1.3, rows=9)
    smooth, flipped = split.evidence.noisy[0], copy.deepcopy(split.evidence.noisy[0])
    split.values("raw", UP, 9, flipped)[:] *= 1.3
    assert rerun_as_script(split, [smooth, smooth, flipped]) == 3
    assert "gradients/mismatch" not in split.codes()


def test_an_error_is_inconclusive_if_the_extra_noisy_run_fails(split):
    scale(split, UP, 1.3, rows=9)
    assert rerun_as_script(split, [None]) == 1
    assert split.finding("gradients/mismatch").inconclusive


def test_noise_that_hides_one_gradient_is_inconclusive_unless_the_error_is_gross(split):
    values = split.evidence.noisy[0].role("raw")[UP].values
    values[::2] *= 3
    values[1::2] *= -1
    assert split.codes() == ["gradients/no-proof"]
    assert UP in split.finding("gradients/no-proof").message
    scale(split, UP, 12, rows=0)
    assert split.finding("gradients/mismatch").inconclusive
    scale(split, UP, 100, rows=5)
    assert not split.finding("gradients/mismatch").inconclusive


def test_a_gradient_that_fp32_lacks_is_not_passed_over(split):
    del split.evidence.replay.tensors["raw"][UP]
    assert UP in split.finding("run/no-evidence").message


def test_buffers_are_judged_in_value_dtype_and_presence(split):
    kept = copy.deepcopy(split.evidence.baseline.role("weight")[UP])
    split.claim(features=frozenset({"lazy"}))
    for run in (split.trace, split.evidence.replay):
        run.tensors["buffer"] = {"table": copy.deepcopy(kept)}
    assert split.codes() == []
    split.values("buffer", "table", 0)[:] *= 1.1
    split.relabel("buffer", "table", dtype="fp16")
    split.trace.role("buffer")["table"].disagreements.append((0, (0, 1)))
    assert split.codes() == ["replicas/buffer", "buffers/dtype", "buffers/mismatch"]
    split.drop("buffer", "table")
    assert split.codes() == ["buffers/missing"]


def test_buffers_that_a_checkpoint_lacks_are_judged_at_the_end_or_are_inconclusive(split):
    moving = split.evidence.baseline.role("weight")[UP].at([0, 0])
    moving.steps, moving.values[1] = [0, 1], 1.0
    still, ends = moving.at([0, 0]), moving.at([0, 0])
    still.steps, ends.steps = [0, 1], [0, 20]
    split.claim(features=frozenset({"lazy"}))
    for run, series in (split.trace, ends), (split.evidence.baseline, ends):
        run.tensors["buffer"] = {"table": copy.deepcopy(series)}
    split.evidence.replay.tensors["buffer"] = {"table": still}
    split.relabel("buffer", "table", dtype="bf16")
    assert split.codes() == []
    split.values("buffer", "table", 20)[0, 0] += 1
    assert split.place("buffers/mismatch") == (19, "table")
    split.evidence.replay.tensors["buffer"] = {"table": moving}
    assert split.codes() == ["run/no-evidence"]
    assert split.finding("run/no-evidence").inconclusive


def test_a_chaotic_model_is_inconclusive_and_gets_no_diagnosis(judge):
    verdict = judge("chaos", "bf16", "O2")
    assert [finding.code for finding in verdict.findings] == ["gradients/no-proof"]
    assert verdict.verdict == "inconclusive"
    assert not any("at fault" in note for note in verdict.notes)


def test_a_unit_that_flips_between_two_pinned_outputs_is_no_fault(judge):
    verdict = judge("clamped", "bf16", "O1")
    assert (verdict.findings, "pinned" in verdict.usage) == ([], True)


def test_a_variance_in_fp16_is_named_while_it_still_fits(judge):
    verdict = judge("variance", "fp16", "O2")
    assert verdict.verdict == "pass"
    assert verdict.peaks[0].layer == "middle"
    assert verdict.peaks[0].value > 1000
    assert "buffers" in verdict.checks_run


def test_micro_batches_that_do_not_add_up_are_compared_with_fp32_micro_batches(judge):
    assert judge("normed", "fp16", "O1", "accum").findings == []


def test_noise_enters_the_cross_entropy_only_if_o2_computed_it_in_half_precision(split):
    assert not rounds_its_loss(split.trace, "O2")
    split.ranks[0].computed.append((0, "cross-entropy", "", "bf16"))
    assert rounds_its_loss(split.trace, "O2")
    assert not rounds_its_loss(split.trace, "O1")


def test_an_optimizer_without_a_rule_is_compared_with_its_own_fp32_step(judge):
    verdict = judge("ruleless", "bf16", "O1")
    assert verdict.verdict == "pass"
    assert "update" in verdict.usage
    assert not any(name.startswith("updates") for name in verdict.not_checked)


def test_an_update_that_is_not_the_optimizer_s_own_fp32_step(loaded):
    loaded.trace.setup.rules[UP].kind = "mine"
    assert loaded.verdict().not_checked["updates by mine"]
    loaded.swap(own_steps=copy.deepcopy(loaded.trace))
    assert loaded.codes() == []
    loaded.values("weight", UP, 8, loaded.evidence.own_steps)[:] *= 1.0001
    assert loaded.place("updates/weight") == (7, UP)
