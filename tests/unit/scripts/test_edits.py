"""What a change does to a script, and the lines that it gives. One rank runs all the scripts."""

import json

import pytest

from ampcheck.cli import main

SCRIPT = """
import json, os, sys, paddle
from paddle import nn
from ampcheck.scripts.changes import Change
from ampcheck.scripts.orders import ScriptOrders
from ampcheck.scripts.overrides import Overrides

def rmsprop():
    network = nn.Linear(2, 2)
    rule = paddle.optimizer.RMSProp(0.1, parameters=network.parameters())
    paddle.amp.decorate(network, level="O2")(x.astype("float16"))

def lists():
    for own in None, ["tanh"], None:
        with paddle.amp.auto_cast(custom_black_list=own):
            nn.Linear(2, 2)(x)

def fit():
    model = paddle.Model(nn.Linear(2, 2))
    model.prepare(paddle.optimizer.SGD(parameters=model.parameters()), nn.MSELoss(), None, "O1")
    model.train_batch([x], [x])

def unnamed():
    paddle.amp.decorate(nn.Sequential(nn.Tanh(), nn.Linear(2, 2)), level="O1")

def called():
    nn.Sequential(nn.Linear(2, 2))(x)

def forward():
    nn.Sequential(nn.Linear(2, 2)).forward(x)

x, tried = paddle.ones([2, 2]), Change(level="O1", dtype="bfloat16", completes_amp=True)
for script, change in {
    rmsprop: Change(master_weight=True),
    lists: Change(black_list=("pow",)),
    fit: Change(black_list=("pow",), dtype="bfloat16"),
    unnamed: Change(fp32_layers=("0", "other_stage")),
    called: tried,
    forward: tried,
}.items():
    if not os.fork():  # the wrappers cannot be removed
        overrides = Overrides(change, ScriptOrders("fp32", 1, 0, sys.argv[1]))
        overrides.install(None)
        script()
        with open(f"{sys.argv[1]}/{script.__name__}.json", "w") as file:
            json.dump(vars(overrides._report), file, default=list)
        os._exit(0)
    assert os.wait()[1] == 0
"""


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    (script := tmp_path_factory.mktemp("edits") / "train.py").write_text(SCRIPT)
    assert main(["launch", "-n", "1", "--device", "cpu", str(script), str(script.parent)]) == 0
    return {file.stem: json.loads(file.read_text()) for file in script.parent.glob("*.json")}


def test_an_optimizer_without_the_argument_gets_master_weights_from_decorate(reports):
    ((place, line),) = reports["rmsprop"]["edits"].items()
    assert place == "Once rule, the RMSProp, is built"
    assert line.startswith('paddle.amp.decorate(paddle.nn.Layer(), rule, "O2"')


def test_a_call_whose_lists_vary_gets_no_fixed_list(reports):
    (code,) = reports["lists"]["edits"].values()
    assert "custom_black_list" not in code
    assert code.count("Put pow on each black list") == 1


def test_paddles_model_gets_only_what_it_can_be_given(reports):
    code = reports["fit"]["edits"]["In the amp_configs of Model.prepare"]
    assert '"custom_black_list": ["pow"],' in code
    assert reports["fit"]["unsettable"] == "dtype"


def test_a_network_without_a_variable_is_given_one_and_the_patterns_of_all_stages(reports):
    place, line = list(reports["unnamed"]["edits"].items())[-2]
    assert "the Sequential itself, not a wrapper" in place
    assert line == 'fp32_layers = keep_in_fp32(network, ["0", "other_stage"])'


def test_code_that_the_added_auto_cast_misses_is_noted(reports):
    assert [reports[name]["bypassed"] for name in ("called", "forward")] == [
        "",
        "Sequential.forward",
    ]
