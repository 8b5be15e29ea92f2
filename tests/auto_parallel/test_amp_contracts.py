"""Paddle keeps its word for the arguments and branches that no case's training takes.

A contract is a small experiment in src/ampcheck/train/contracts, named like its function. Each of
CASES runs all of them on its ranks, once for all the tests of this file.
"""

import pickle

import pytest
from filelock import FileLock

from ampcheck.cases.support import checked_case
from ampcheck.checks.verdict import Verdict

CASES = [
    "mlp-fp16-O1-contracts",
    "mlp-bf16-O2-contracts",
    "mlp-dp2-fp16-O2-contracts",
    "mlp-tp2-bf16-O1-contracts",
]
pytestmark = pytest.mark.amp_together


def promises(sentences):
    rows = [pytest.param(name, sentence, id=name) for name, sentence in sentences.items()]
    return pytest.mark.parametrize(("name", "sentence"), rows)


@pytest.mark.amp(cases=CASES)
def test_the_ranks_train_and_then_run_every_experiment(amp_case, amp_check):
    amp_check(amp_case)


@promises(
    {
        "schedule": "The scale grows and backs off on schedule, and only finite steps are applied.",
        "fixed-scale": "A fixed scale stays, and still unscales. A disabled scaler only steps.",
        "setters": "The setters act as the arguments do, and the getters give what was set.",
        "restored": "A scaler that loads a state goes on as the saved one would have.",
        "every-gradient-counts": "An overflow in any one parameter skips them all.",
        "two-optimizers": "Each of two optimizers is unscaled once.",
        "half-loss": "An fp16 loss is scaled in fp32.",
    }
)
def test_the_scaler(holds, name, sentence):
    """GradScaler, alone and through shard_scaler."""
    holds(name, sentence)


@promises(
    {
        "default-lists": "Ops that can leave half's range run in fp32, and products in half.",
        "levels-and-lone-lists": "Each level is obeyed, and each custom list on its own.",
        "decorated-lists": "decorate treats every model and optimizer of a list.",
        "kept-in-fp32": "Norms and excluded layers stay in fp32, and integers stay integers.",
        "save-dtype": "save_dtype changes the state dict only.",
    }
)
def test_casting(holds, name, sentence):
    """auto_cast and decorate."""
    holds(name, sentence)


@promises(
    {
        "adamw-arguments": "AdamW obeys a plain learning rate, its betas, its decay and amsgrad.",
        "group-decay": "Each of AdamW's groups has its own epsilon and decay.",
        "group-betas": "Each of AdamW's groups has its own betas.",
        "master-weights": "multi_precision keeps master weights without decorate.",
        "special-parameters": "Frozen and unused parameters stay, and their own rates count.",
        "sgd-decay": "SGD decays by the parameter's regularizer, or else by its own.",
        "sgd-group-decay": "Each of SGD's groups has its own decay, or else the optimizer's.",
        "rolled-back": "set_state_dict replaces the state of an optimizer that has moved on.",
        "changed-rate": "set_lr and set_lr_scheduler act on the next step.",
        "warm-up": "A linear warm-up leads into a cosine decay, also when it is saved and loaded.",
    }
)
def test_the_optimizers(holds, name, sentence):
    """AdamW, SGD and the schedules of their learning rates."""
    holds(name, sentence)


@promises(
    {
        "by-global-norm": "The norm is brought within the limit, apart from need_clip=False.",
        "tiny-norm": "Tiny gradients are clipped like any others.",
        "by-value-and-by-norm": "One clip bounds each value, and the other each tensor's norm.",
        "groups-and-decay": "A group's own clip counts, and the decay is added after it.",
        "half-gradients": "A clipped half gradient is as exact as its dtype allows.",
    }
)
def test_bounding_gradients(holds, name, sentence):
    """ClipGradByGlobalNorm, ClipGradByNorm and ClipGradByValue."""
    holds(name, sentence)


@promises(
    {
        "signatures": "Keywords, tuples and several outputs survive.",
        "casts-without-random-state": "Both passes are cast, also when no random state is kept.",
        "sequential": "recompute_sequential runs each layer once.",
        "reused-block": "Nested blocks, and a block that is used twice, add up their gradients.",
        "offloaded-inputs": "Offloaded inputs get their gradients.",
        "recomputed-backward": "The block's backward pass runs outside auto_cast.",
    }
)
def test_computing_blocks_again(holds, name, sentence):
    """recompute, with and without reentry."""
    holds(name, sentence)


@promises(
    {
        "uneven-sampler": "No rank ends early when rows do not divide, and drop_last is obeyed.",
        "epochs": "Each epoch has a new order, which set_epoch brings back.",
        "plain-loader": "A shuffled epoch has each row once, and drop_last is obeyed.",
        "sharded-loader": "shard_dataloader splits lists and dicts once, and restarts each epoch.",
    }
)
def test_feeding_data(holds, name, sentence):
    """Samplers, DataLoader and shard_dataloader."""
    holds(name, sentence)


@promises(
    {
        "evaluation": "eval() turns dropout off, and train() on again.",
        "mesh-random-state": "Each shard draws its own numbers, and the global state stays.",
        "random-state-by-mesh": "Meshes of one shape draw different numbers.",
        "uneven-checkpoint": "A tensor whose dims do not divide loads under any placement.",
        "checkpoint-dtypes": "A checkpoint keeps every bit, in every dtype.",
    }
)
def test_state(holds, name, sentence):
    """Random state and checkpoints."""
    holds(name, sentence)


@promises(
    {
        "stage-signatures": "Stages pass on keywords, several tensors and their gradients.",
        "stage-backward": "A stage's backward pass runs outside auto_cast.",
        "gathering-plans": "gather_output and is_input_parallel give whole tensors and gradients.",
        "linear-gradient": "A Linear with a bias leaves the batch split in its backward pass.",
        "awkward-shapes": "Each stage trains shapes that do not divide as one rank does.",
        "tensor-fusion": "Gradients in one flat buffer are summed, reduced, clipped and cleared.",
    }
)
def test_stages_and_shards(holds, name, sentence):
    """PipelineStage, the plans of dist.parallelize, and the sharding stages."""
    holds(name, sentence)


@pytest.fixture(scope="module")
def verdicts(amp_runner):
    return [amp_runner.judge(checked_case(name)) for name in CASES]


@pytest.fixture
def holds(verdicts, amp_record):
    """Gives a contract its own verdict, from what the cases found."""

    def check(name, sentence):
        code = f"contracts/{name}"
        own = Verdict(f"contract-{name}", "pass", kind="test", notes=[sentence])
        for verdict in verdicts:
            if found := [finding for finding in verdict.findings if finding.code == code]:
                own.findings += found
                own.command = verdict.command
        if own.findings:
            own.verdict = "known-bug" if all(one.known_bug for one in own.findings) else "fail"
        elif not any(code in verdict.checks_run for verdict in verdicts):
            if skipped := [verdict for verdict in verdicts if verdict.verdict == "skip"]:
                pytest.skip(skipped[0].notes[0])
            outcomes = ", ".join(f"{verdict.case} ({verdict.verdict})" for verdict in verdicts)
            pytest.fail(f"no case ran the experiment {name}: {outcomes}", pytrace=False)
        amp_record(own)

    return check


class JudgingOnce:
    """A runner whose first verdict on a case serves every test and every xdist worker."""

    def __init__(self, runner):
        self.runner = runner

    def __getattr__(self, name):
        return getattr(self.runner, name)

    def judge(self, case, *model):
        self.runs.scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = self.runs.scratch / f"{case}.verdict"
        with FileLock(f"{file}.lock"):
            if not file.exists():
                file.write_bytes(pickle.dumps(self.runner.judge(case, *model)))
        return pickle.loads(file.read_bytes())


@pytest.fixture(scope="module")
def amp_runner(amp_runner):
    return JudgingOnce(amp_runner)
