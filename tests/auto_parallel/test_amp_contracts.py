"""Paddle keeps its word for the arguments and branches that no case's training takes.

A contract is a small experiment in src/ampcheck/train/contracts, named like its function. Each of
CASES runs all of them on its ranks, once for all the tests of this file.
"""

import pickle
from dataclasses import replace

import pytest
from filelock import FileLock

from ampcheck.cases.contracts import why_absent
from ampcheck.cases.support import checked_case
from ampcheck.launch import paddle_build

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


@promises(
    {
        "listed-buffers": "state_dict has the persistent buffers of every layer, and no others.",
        "loaded-buffers": "Buffers come back from a file, and missing or stray names are told.",
        "decorated-buffers": "decorate casts float buffers with their layer, and spares the rest.",
        "placed-buffers": "shard_layer places every buffer, and a split one survives decorate.",
        "placed-caches": "shard_layer keeps a buffer that is not persistent out of the state dict.",
        "checkpointed-buffers": "Buffers come back from a checkpoint of another layout.",
        "running-statistics": "Batch norm keeps the whole batch's statistics, in fp32.",
        "frozen-statistics": "use_global_stats freezes them, and no optimizer moves them.",
        "updated-buffers": "A buffer that the forward pass updates counts the whole batch.",
        "derived-weights": "weight_norm and spectral_norm renew and save their state.",
        "kept-attributes": "Placing, casting and copying keep attributes, freezing and modes.",
        "recomputed-modes": "A block in eval() is recomputed so.",
        "saved-schedules": "Each schedule of the learning rate goes on where it was saved.",
    }
)
def test_what_layers_keep(holds, name, sentence):
    """State that is not a parameter: buffers, running statistics, attributes and schedules."""
    holds(name, sentence)


@promises(
    {
        "loaded-weights": "Training starts from weights that were loaded after decorate.",
        "loaded-checkpoint": "Training starts from weights that were loaded in place.",
        "evaluation-between": "Evaluation leaves training alone, also between micro-batches.",
        "abandoned-passes": "A forward pass that is dropped, or that raises, leaves no trace.",
        "discarded-gradients": "Gradients that are cleared without a step are gone.",
        "frozen-for-a-while": "A frozen layer stays, and goes on from its own moments.",
        "thawed-later": "A layer that is thawed after the first step trains.",
        "idle-layer": "A layer starts to train in the first step that uses it.",
        "released-gradients": "A layer whose gradient was released rests while it is idle.",
        "rate-between-steps": "Each step takes the rate that was set last, 0 included.",
        "changing-batches": "Batches and their number may change from step to step.",
        "two-backward-passes": "Two forward passes may share a backward pass, and the reverse.",
        "logged-gradients": "Reading losses, gradients and state changes nothing.",
        "skipped-first-step": "A step that overflows does not count, the first one included.",
        "moving-average": "An average of the weights can be kept, swapped in and swapped out.",
        "frozen-copy": "A deep copy keeps its weights, and leaves the original alone.",
        "saved-for-inference": "One rank serves the saved weights, and training goes on.",
        "rolled-back-run": "A live run that loads a checkpoint goes on from there.",
        "restored-optimizer": "set_state_dict takes a live network and optimizer back.",
        "second-phase": "A new optimizer starts from the weights, with no moments.",
    }
)
def test_loops_between_steps(holds, name, sentence):
    """Each routine runs at O1 or O2, with master_grad, and in each sharding stage, beside NumPy."""
    holds(name, sentence)


@promises(
    {
        "embedding-arguments": "The padding row gives zeros and gets no gradient, in any shard.",
        "product-arguments": "Biases, transposes and factors count once.",
        "norm-arguments": "Norms obey their epsilon, shape, groups and format.",
        "convolution-arguments": "Convolutions obey their stride, dilation, groups and padding.",
        "pooling-arguments": "Pools, upsampling and padding obey their arguments.",
        "activation-arguments": "Activations obey their axis and their constants.",
        "attention-arguments": "Masked cross-attention may be split by rows or by heads.",
        "dropout-arguments": "Dropout obeys its rate, mode and axes.",
        "lazy-initializers": "Lazy initializers obey their arguments on a split weight.",
        "cross-entropy-arguments": "Ignored labels, weights and smoothing count on all ranks.",
        "other-losses": "The other losses obey their reduction and their weights.",
        "reduction-arguments": "Reductions and shifts are right along a split axis.",
    }
)
def test_arguments_of_layers(holds, name, sentence):
    """Each call follows its NumPy formula on one rank, and gives the same when it is split."""
    holds(name, sentence)


@promises(
    {
        "amp-queries": "The queries follow every form of auto_cast.",
        "decorate-forms": "decorate returns what it was given, and casts only at O2.",
        "cast-layers": "Layer.to, float16, bfloat16 and float cast in place.",
        "layer-astype": "Layer.astype casts parameters and buffers.",
        "needless-scaler": "A scaler that is left on under bf16 changes nothing.",
        "other-optimizers": "The other optimizers add small steps up in a master weight.",
        "clipping-functions": "clip_grad_norm_ and clip_grad_value_ obey their arguments.",
        "clipping-split-gradients": "clip_grad_norm_ takes the norm of the whole gradient.",
        "operator-statistics": "collect_operator_stats counts the calls in each dtype.",
        "numerics-checkers": "The checkers find a NaN while they are on, and only then.",
        "compared-dumps": "compare_accuracy pairs calls in order, and marks overflows.",
        "refused-misuse": "A misuse that would train on with wrong numbers raises.",
    }
)
def test_the_rest_of_the_package(holds, name, sentence):
    """paddle.amp's queries and debugging tools, and the other ways to cast, step and bound."""
    holds(name, sentence)


@promises(
    {
        "mesh-queries": "A mesh knows its parts, its groups and each rank's place.",
        "made-tensors": "shard_tensor, dtensor_from_fn and set_value obey their arguments.",
        "uneven-tensors": "Rows that the ranks do not divide are loaded and gathered.",
        "moved-tensors": "reshard keeps values, dtype and gradients between all placements.",
        "unsharded-tensors": "unshard_dtensor gives the whole tensor, and keeps a parameter one.",
        "wrapped-layers": "shard_layer calls shard_fn, input_fn and output_fn once each.",
        "mapped-functions": "local_map joins local results, and passes gradients back.",
        "mapped-by-default": "Without in_placements, local_map takes inputs as they are.",
        "local-layers": "LocalLayer joins local results, and obeys grad_dist_attrs.",
        "copied-shards": "A deep copy of a split parameter has all of it.",
        "merged-checkpoint": "load_merged_state_dict gives whole tensors.",
    }
)
def test_distributed_tensors(holds, name, sentence):
    """Meshes, and the calls that make, move and take apart a distributed tensor."""
    holds(name, sentence)


@promises(
    {
        "plan-keys": "A key names layers or one parameter, in whole or by a pattern.",
        "sequence-plans": "Begin, End, Enable and Disable split the sequence where they should.",
        "preparing-plans": "PrepareLayerInput and PrepareLayerOutput act once, on its mesh.",
        "tied-plans": "A shared weight stays one, and is split as asked.",
        "embedding-plans": "An embedding may be split by rows or by columns.",
        "spatial-plans": "ConvParallel splits the width where it can.",
        "spatial-bias": "ConvParallel adds the bias.",
        "spatial-casts": "ConvParallel trains at O1.",
        "pipeline-plans": "Tuples, lists, dicts and a global layer's output cross stages.",
        "pipeline-names": "A stage ends after the named layer, whatever the next is called.",
        "separate-calls": "parallelize_model and parallelize_optimizer obey each sharding level.",
        "planned-groups": "parallelize keeps an optimizer's groups.",
    }
)
def test_the_other_plans(holds, name, sentence):
    """Each plan of dist.parallelize gives its placements, and one rank's outputs and gradients."""
    holds(name, sentence)


@promises(
    {
        "cut-batches": "Every row is in one micro-batch, also when their number does not divide.",
        "scheduled-outputs": "A schedule returns the whole batch's output, on the last stage.",
        "loader-arguments": "shard_dataloader sends each input to its stage, dense if asked.",
        "fully-sharded": "fully_shard trains as one rank does, with and without fusion.",
        "fused-accumulation": "fully_shard's fused buffers add micro-batches up.",
        "fused-replicas": "fully_shard's fused buffers count a whole gradient once.",
        "automatic-data-parallel": "enable_auto_dp trains as one rank does.",
        "automatic-sharding": "enable_auto_dp trains so under stage 1 too.",
        "chosen-layout": "to_distributed trains as one rank does.",
        "sharding-arguments": "A stage finds its axis by name or index, on any mesh.",
        "accumulation-steps": "gradient_accumulation_steps averages in the aligned mode only.",
        "static-modes": "A static model evaluates and loads weights between steps.",
        "strategy-values": "Strategy keeps the values that it is given.",
    }
)
def test_other_ways_to_train(holds, name, sentence):
    """Micro-batches, the other kinds of data parallelism, and the modes of a static model."""
    holds(name, sentence)


@pytest.fixture(scope="module")
def verdicts(amp_runner):
    return [amp_runner.judge_with_claims(checked_case(name)) for name in CASES]


@pytest.fixture
def holds(verdicts, amp_record):
    """Gives a contract its own verdict, from what the cases found."""
    from ampcheck.running.contracts import verdict_of  # it loads NumPy, which would slow collection

    def check(name, sentence):
        verdict = verdict_of(name, verdicts, why_absent(name, paddle_build().version) or "")
        verdict.notes.append(sentence)
        amp_record(verdict)

    return check


class JudgingOnce:
    """A runner whose first verdict on a case serves every test and every xdist worker."""

    def __init__(self, runner):
        self.runner = runner

    def __getattr__(self, name):
        return getattr(self.runner, name)

    def judge(self, case, *model):
        """The claims are stored once, with their contracts."""
        return replace(self.judge_with_claims(case, *model), results={})

    def judge_with_claims(self, case, *model):
        self.runs.scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = self.runs.scratch / f"{case}.verdict"
        with FileLock(f"{file}.lock"):
            if not file.exists():
                file.write_bytes(pickle.dumps(self.runner.judge(case, *model)))
        return pickle.loads(file.read_bytes())


@pytest.fixture(scope="module")
def amp_runner(amp_runner):
    return JudgingOnce(amp_runner)
