"""A user's model with its own loss, optimizer and dropout."""

import json
import sys

import pytest

import ampcheck
from ampcheck.cases import matrix

MODELS = """
import dataclasses
import ampcheck

def build(options):
    from paddle import nn

    class Net(nn.Layer):
        def __init__(self):
            super().__init__()
            self.up, self.drop, self.down = nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 4)

        def forward(self, x, mask, labels):
            logits = self.down(self.drop(nn.functional.relu(self.up(x))))
            losses = nn.functional.cross_entropy(logits, labels, reduction="none").flatten()
            return (losses * mask).sum() / mask.sum(), logits

    return Net()

def batch(rng):
    x = rng.normal(size=(32, 8)).astype("float32")
    return x, (x[:, 7] < 1).astype("float32"), x[:, :4].argmax(1)

def lamb(network):
    import paddle
    return paddle.optimizer.Lamb(0.01, parameters=network.parameters())

plan = ampcheck.Plan(columns=["up"], rows=["down"])
own = ampcheck.Model("own", build, batch, plan=plan, supports=["accum", "ref64"], optimizer=lamb)
pair = dataclasses.replace(own, name="pair", optimizer=lambda network: (lamb(network), None))
rows = ampcheck.Model("rows", build, lambda rng: (batch(rng), None), lambda out, _: out[1])
"""


@pytest.fixture
def run(command, jobs, tmp_path):
    (tmp_path / "recipes.py").write_text(MODELS)
    yield lambda model, name: command(
        "run", "--json", f"--model=recipes.py:{model}", f"{model}-{name}"
    )
    sys.modules.pop("recipes", None)


def test_dropout_a_mask_and_an_optimizer_that_is_not_sharded_pass(run):
    (verdict,) = json.loads(run("own", "tp2-bf16-O2").stdout)
    assert (verdict["verdict"], verdict["findings"]) == ("pass", [])
    assert {"updates", "gradients"} <= set(verdict["checks_run"])


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("dp2-zero1-bf16", "takes only AdamW and SGD"),
        ("bf16-ref64", "draws random numbers"),
        ("dp3", "3 ways, and own's has 32 rows"),
        ("dp2-loader", "one array of inputs"),
    ],
)
def test_a_case_that_the_model_rules_out_says_why_and_does_not_pass(run, name, said):
    done = run("own", name)
    (verdict,) = json.loads(done.stdout)
    assert (verdict["losses"], done.returncode != 0) == ([], True)
    assert said in verdict["notes"][0]


@pytest.mark.parametrize(
    ("model", "name", "said"),
    [
        ("own", "bf16-clip", "brings its own optimizer"),
        ("pair", "bf16", "optimizer function returned a tuple"),
        ("rows", "bf16", "loss is of shape [32, 4]"),
    ],
)
def test_a_mistake_gets_its_cause_and_status_2(run, model, name, said):
    done = run(model, name)
    assert (done.returncode, said in done.stderr) == (2, True), done


def test_the_matrix_keeps_the_features_that_leave_the_recipe_alone():
    model = ampcheck.Model("toy", print, print, optimizer=print)
    words = {word for case in matrix.for_model(model.ref("")) for word in case.features}
    assert words == {"overflow", "release", "accum", "repeat", "resume"}


def test_an_optimizer_in_place_of_its_function_is_refused():
    with pytest.raises(ampcheck.AmpcheckError, match="optimizer must be a function"):
        ampcheck.Model("toy", print, print, optimizer=object())
