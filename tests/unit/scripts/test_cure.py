"""`ampcheck cure` and `check --try` on real scripts.

Each test starts Paddle many times, so most run only with `-m nightly`.
"""

import ast
import json
import re
import statistics
import sys
from pathlib import Path

import pytest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FOLDER = Path(__file__).with_name("failures")
FAILURES = tomllib.loads((FOLDER / "failures.toml").read_text())
OTHER_FAILURES = {
    "buffer": ("decorate", "layer middle kept in fp32"),
    "own-cast": ("cast", "the own code of Network kept in fp32"),
    "plain-function": ("square", "the network's outputs cast to fp32"),
    "high-scale": ("cast", "a loss scale of 1024"),
    "low-scale": ("check_finite_and_unscale", "master gradients and a loss scale of 65536"),
}
ON_ONE_RANK = ("-n", 1, "--device", "cpu")

IN_FP32 = """
import paddle
from paddle import nn

paddle.distributed.init_parallel_env()
paddle.seed(0)
network = paddle.DataParallel(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)))
optimizer = paddle.optimizer.AdamW(1e-3, parameters=network.parameters())
paddle.seed(1 + paddle.distributed.get_rank())
for _ in range(20):
    x = paddle.randn([32, 8])
    nn.functional.mse_loss(network(x), x[:, :1]).backward()
    nn.utils.clip_grad_norm_(network.parameters(), 0.5)
    optimizer.step()
    optimizer.clear_grad()
"""

EVALUATES_IN_FP32 = """
import paddle

network = paddle.amp.decorate(paddle.nn.Linear(8, 8), level="O1", dtype="bfloat16")
optimizer = paddle.optimizer.AdamW(1e-3, parameters=network.parameters())
for _ in range(20):
    with paddle.amp.auto_cast(level="O1", dtype="bfloat16"):
        network(paddle.randn([32, 8])).astype("float32").square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
    with paddle.no_grad():
        network(paddle.randn([32, 8]))
"""

PIPELINE = """
import sys, paddle
from paddle import nn
from paddle.distributed import fleet

class Clock(nn.Layer):
    def forward(self, x):
        return x + paddle.sin(paddle.arange(70_000, 70_008).astype(x.dtype))

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"pp_degree": 2}
strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 16}
fleet.init(is_collective=True, strategy=strategy)
paddle.seed(0)
layers = 2 * [fleet.meta_parallel.LayerDesc(*row) for row in ((nn.Linear, 8, 8), (Clock,))]
network = fleet.meta_parallel.PipelineLayer(layers, num_stages=2, loss_fn=nn.MSELoss())
optimizer = fleet.distributed_optimizer(paddle.optimizer.AdamW(parameters=network.parameters()))
model, is_on = fleet.distributed_model(network), sys.argv[1] == "on"
scaler = fleet.distributed_scaler(paddle.amp.GradScaler(is_on, init_loss_scaling=128))
for _ in range(20):
    with paddle.amp.auto_cast(is_on):
        model.train_batch(list(paddle.randn([2, 32, 8])), optimizer, scaler=scaler)
"""

MODEL = """
import ampcheck


def batch(rng):
    x = rng.normal(size=(16, 8)).astype("float32")
    return x, x[:, :1]


def build(options):
    import paddle
    from paddle import nn

    class Scores(nn.Layer):
        def forward(self, x):
            products = paddle.matmul(400 * x[:, :, None], 400 * x[:, None])
            return paddle.tanh(products.mean(-1) / 160_000)

    return nn.Sequential(nn.Linear(8, 8), Scores(), nn.Linear(8, 1))


def loss(output, labels):
    return (output.astype("float32") - labels).square().mean()


model = ampcheck.Model("scores", build, batch, loss)
"""


def pasted(script, lines):
    """Return the script with each piece of a cure where its comment says."""
    tree = ast.parse(script)
    _, *pieces = re.split(r"^# (.*):\n", lines, flags=re.M)
    for place, code in zip(pieces[::2], pieces[1::2], strict=True):
        if place == "At the top of the script":
            tree.body[1:1] = ast.parse(code).body
        elif built := re.match(r"Once (\w+),", place):
            texts = [ast.unparse(statement) for statement in tree.body]
            at = next(i for i, text in enumerate(texts) if text.startswith(f"{built[1]} = "))
            tree.body[at + 1 : at + 1] = ast.parse(code).body
        else:
            function, line = re.fullmatch(r"In the call of (\w+) at .*:(\d+)", place).groups()
            (call,) = (
                node
                for node in ast.walk(tree)
                if isinstance(node, ast.Call) and node.lineno == int(line)
                if ast.unparse(node.func) == f"paddle.amp.{function}"
            )
            new = ast.parse(f"f({code}\n)").body[0].value.keywords
            call.keywords = list({word.arg: word for word in (*call.keywords, *new)}.values())
    return ast.unparse(tree)


def cured(command, script, *words):
    """Return the verdict of `cure`, once the script has passed with the printed lines pasted in."""
    done = command("cure", *ON_ONE_RANK, script, *words)
    assert done.returncode == 0, done.stdout
    (verdict,) = json.loads(Path("amp-results/latest/results.json").read_text())["cases"]
    assert verdict["verdict"] == "fail"
    assert 0.1 < verdict["cure"]["half_share"] <= 1
    assert verdict["cure"]["lines"] in done.stdout
    Path(script.name).write_text(pasted(script.read_text(), verdict["cure"]["lines"]))
    done = command("check", *ON_ONE_RANK, script.name, *words)
    assert done.returncode == 0, done.stdout
    return verdict


@pytest.fixture(scope="module")
def verdicts():
    return {}


@pytest.fixture
def verdict_of(command, verdicts):
    """Cures each listed failure only once for all tests."""

    def get(name):
        if name not in verdicts:
            verdicts[name] = cured(command, FOLDER / f"{name}.py")
        return verdicts[name]

    return get


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.nightly] * (n != "mask_constant")) for n in FAILURES],
)
def test_the_culprit_is_named_and_the_pasted_cure_passes(verdict_of, name):
    culprit, wanted = verdict_of(name)["culprit"], FAILURES[name]
    assert (culprit["kind"], culprit["direction"]) == (wanted["kind"], wanted["direction"])
    assert culprit["op"] in wanted["ops"] or not wanted["ops"]
    assert culprit["layer"] == wanted["layer"] or not wanted["layer"]


@pytest.mark.nightly
def test_the_median_cure_takes_at_most_six_runs(verdict_of):
    assert statistics.median(verdict_of(name)["cure"]["runs"] for name in FAILURES) <= 6


@pytest.mark.nightly
@pytest.mark.parametrize("kind", OTHER_FAILURES)
def test_each_kind_of_change_cures_a_script(command, kind):
    verdict = cured(command, FOLDER.with_name("other_failures.py"), kind)
    assert (verdict["culprit"]["op"], verdict["cure"]["change"]) == OTHER_FAILURES[kind]


@pytest.mark.nightly
def test_a_script_in_fp32_is_tried_in_each_precision(command):
    Path("train.py").write_text(IN_FP32)
    done = command("check", "--device", "cpu", "--json", "--try", "bf16-O2,fp16-O1", "train.py")
    shown = [(v["case"], v["precision"], v["verdict"]) for v in json.loads(done.stdout)]
    assert shown == [(f"train.py@{name}", name, "pass") for name in ("bf16-O2", "fp16-O1")]


@pytest.mark.nightly
def test_a_script_that_evaluates_outside_auto_cast_can_be_tried_at_o2(command):
    Path("train.py").write_text(EVALUATES_IN_FP32)
    done = command("check", *ON_ONE_RANK, "--try", "bf16-O2", "train.py")
    assert done.returncode == 0, done.stdout


@pytest.mark.nightly
def test_a_pipelines_layers_without_parameters_are_tried_and_cured_on_both_stages(command):
    (script := Path("train.py").resolve()).write_text(PIPELINE)
    words = "--device", "cpu", "--steps", 7
    done = command("check", *words, "--try", "fp16-O1", script, "off")
    assert (done.returncode, "culprit/overflow" in done.stdout) == (1, True)
    (verdict,) = json.loads(command("cure", *words, "--json", script, "on").stdout)
    script.write_text(pasted(PIPELINE, verdict["cure"]["lines"]))
    assert command("check", *words, script, "on").returncode == 0


@pytest.mark.nightly
def test_a_model_is_cured_in_its_own_layout(command):
    Path("model.py").write_text(MODEL)
    done = command("cure", "--device", "cpu", "--json", "--model", "model.py", "scores-dp2-fp16-O1")
    (verdict,) = json.loads(done.stdout)
    assert (done.returncode, verdict["layout"]) == (0, "dp2")
    assert (verdict["culprit"]["op"], verdict["culprit"]["layer"]) == ("matmul", "1")
    assert "model_script" not in verdict["cure"]["lines"] + verdict["findings"][1]["message"]


def test_a_model_is_not_cured_on_other_ranks_than_its_case_has(command):
    Path("model.py").write_text(MODEL)
    done = command("cure", "-n", 4, "--model", "model.py", "scores-dp2-fp16-O1")
    assert (done.returncode, "needs -n 2, not -n 4" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("check", "--try", "fp8-O2"), "--try has 'fp8-O2'"),
        (("check", "--try", ""), "--try has ''"),
        (("cure", "--max-runs", 2), "--max-runs 2 must be 3 or more"),
        (("cure",), "there is no script train.py"),
    ],
)
def test_bad_options_are_refused(command, words, message):
    done = command(*words, "train.py")
    assert (done.returncode, message in done.stderr) == (2, True)
