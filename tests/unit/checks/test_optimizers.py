"""Paddle's real optimizers, with other than the suite's settings, against the float64 rules."""

import pytest

from ampcheck.cases.description import ScriptRun
from ampcheck.checks import reduction, updates
from ampcheck.checks.evidence import Evidence
from ampcheck.checks.optimizers import OPTIMIZERS
from ampcheck.checks.verdict import Finding
from ampcheck.launch import Job
from ampcheck.record.trace import Trace

BOUNDS = {"update": 5, "reduction": 5}
STEPS = 6
RECIPES = {
    "sgd": "SGD(0.1, ps, L1Decay(0.01), grad_clip=nn.ClipGradByValue(0.05, -0.02))",
    "momentum": "Momentum(0.1, 0.8, ps, weight_decay=0.01, grad_clip=nn.ClipGradByNorm(0.1))",
    "nesterov": "Momentum(0.1, 0.9, ps, use_nesterov=True)",
    "adam": "Adam(3e-4, parameters=ps, weight_decay=0.01, amsgrad=True)",
    "adamw": "AdamW(3e-4, parameters=ps, grad_clip=nn.ClipGradByGlobalNorm(0.1))",
    "adagrad": "Adagrad(0.1, parameters=ps, initial_accumulator_value=0.1)",
    "adadelta": "Adadelta(0.5, rho=0.9, parameters=ps, weight_decay=0.01)",
    "adamax": "Adamax(0.01, parameters=ps)",
    "rmsprop": "RMSProp(0.01, parameters=ps)",
    "centered": "RMSProp(0.01, momentum=0.5, centered=True, parameters=ps)",
    "lamb": "Lamb(0.01, parameters=ps, exclude_from_weight_decay_fn=lambda p: p.ndim < 2)",
}


def train_each(_):
    import paddle
    from paddle import nn

    from ampcheck.record.observer import Observer
    from ampcheck.record.recorder import Recorder
    from ampcheck.record.trace import ParameterSpec, RankTrace, Setup

    records = {}
    paddle.seed(0)
    for name, recipe in RECIPES.items():
        own = paddle.ParamAttr(learning_rate=0.1, need_clip=False)
        network = nn.Sequential(nn.Linear(4, 8, own), nn.Tanh(), nn.Linear(8, 2))
        names = {**vars(paddle.optimizer), **vars(paddle.regularizer), "nn": nn}
        optimizer = eval(recipe, {**names, "ps": network.parameters()})
        spec = ParameterSpec([0], None, False, 0.0, 1.0)
        setup = Setup(dict.fromkeys(dict(network.named_parameters()), spec))
        observer = Observer(network, [optimizer], None, setup, RankTrace(), Recorder())
        observer.record_state(0)
        for step in range(STEPS):
            observer.begin(step, True, False)
            (network(paddle.randn([16, 4])) - 1).square().mean().backward()
            observer.after_backward()
            optimizer.step()
            optimizer.clear_grad()
            observer.end()
            observer.record_state(step + 1)
        records[name] = observer.record()
    return records


@pytest.fixture(scope="module")
def records(launcher):
    return launcher.run(Job(f"{__file__}:train_each", None, 1, None))[0]


def findings(trace):
    evidence = Evidence(ScriptRun(), None, BOUNDS, trace)
    results = [*reduction.check(evidence), *updates.check(evidence)]
    return [
        (finding.code, finding.parameter) for finding in results if isinstance(finding, Finding)
    ]


def test_every_rule_is_tried(records):
    kinds = {record["setup"]["rules"]["0.weight"]["kind"] for record in records.values()}
    assert kinds == set(OPTIMIZERS)


@pytest.mark.parametrize("name", RECIPES)
def test_the_rule_fits_paddle_and_sees_a_step_that_is_five_percent_too_long(records, name):
    trace = Trace.from_records([records[name]])
    assert findings(trace) == []
    trace.setup.rules["2.weight"].lr_factor *= 1.05
    role = "momentum" if RECIPES[name].startswith("RMSProp") else "weight"
    assert findings(trace) == [(f"updates/{role}", "2.weight")]


@pytest.mark.parametrize("name", ["sgd", "momentum", "adamw"])
def test_reports_a_clip_that_ignores_need_clip(records, name):
    trace = Trace.from_records([records[name]])
    trace.setup.rules["0.weight"].clip = trace.setup.rules["2.weight"].clip
    assert "clipping/mismatch" in dict(findings(trace))
