"""The table of features: what each means, requires and excludes, and its twin run.

To add one, put its word in `Word` and its row in `FEATURES`, and act on it with `case.has(word)`.
"""

import functools
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, get_args

from ampcheck.cases import terms
from ampcheck.cases.terms import (
    AMP,
    O2,
    PIPELINE,
    SCALER,
    SEVERAL_RANKS,
    TENSOR_PARALLEL,
    ZERO_1,
    Requirement,
    Twin,
)

Word = Literal[
    "static", "parallelize", "shardlayer", "lazy", "loader", "fthenb", "1f1b", "vpp", "tied",
    "submesh", "sgd", "tinylr", "groups", "clip", "biggrad", "accum", "ragged", "dropout",
    "recompute", "nonreentrant", "lists", "excluded", "nested", "nopromote", "legacylinear",
    "overflow", "underflow", "minimize", "unscale", "release", "repeat", "resume", "setstate",
    "relayout", "resave", "onedict", "peek", "ref64", "zbh1", "zbvpp",
    "llmlists", "withlora", "alltoall", "ring", "refined", "syncshared", "flashattn", "fusedrope",
    "fusedffn", "fusedrms", "gradadd", "splitloss", "tensorfusion", "zerooverlap",
    "tpoverlap", "sendoverlap", "splitbackward", "cinn", "memory", "fleet", "splitparam",
]  # fmt: skip


@dataclass(frozen=True)
class Feature:
    meaning: str
    needs: tuple[Requirement, ...] = ()
    _: KW_ONLY
    dygraph_needs: tuple[Requirement, ...] = ()
    """Further requirements in dygraph mode. A static case's dygraph twin leaves the feature out."""
    implies: tuple[Word, ...] = ()
    """Features that it implies. The parser adds them to a name that leaves them out."""
    one_of: Literal["placing", "schedule", "loss factor", "update", "checkpoint"] | None = None
    """A case has at most one feature of each such family."""
    excludes: Mapping[Word, str] = field(default_factory=dict)
    """Other features that it cannot run with, each with the reason."""
    static: bool = True
    """Whether it is tested in a static graph."""
    scheduled: bool = True
    """Whether it is tested under a pipeline schedule."""
    needs_schedule: bool = False
    gpu_only: str = ""
    """If set, the reason for skipping its cases on CPU ranks, even in a strict run."""
    hides_micro_batches: bool = False
    """Whether micro-batch gradients must go unrecorded, as hooks would miss or change them."""
    marks: tuple[str, ...] = ()
    """What train/marks.py must observe on some rank. Otherwise Paddle has ignored the feature."""
    twin: Twin | None = None
    cancels: Twin | None = None
    """A twin that is no longer comparable if the case has this feature."""
    rounds_unlike: Twin | None = None
    """A twin that lacks the feature, and so rounds at other points if the case has it."""
    extra_runs: int = 0
    """Its approximate extra cost, in runs of the case without it."""
    sweep_base: str | None = "mlp"
    """The model, and any other words, with which the nightly sweep tries it in each layout.

    With None it runs only where a test lists it.
    """
    is_rare: bool = False
    """Whether a few cases cover it, so that the pr tier need not try it in every layout."""


_NO_BASELINE = "dropout masks depend on the layout and the dtype, so there would be no baseline"
_SPLIT_JOBS = "jobs for the weights' gradients"
_UNTESTED_WITH_FUSION: tuple[Word, ...] = ("resume", "lazy", "peek", "release", "sgd")
_TESTED_WITH_FLEET = (
    "fleet", "splitparam", "1f1b", "vpp", "tied", "sgd", "tinylr", "clip", "biggrad", "accum",
    "excluded", "overflow", "repeat",
)  # fmt: skip


_listed_only = functools.partial(Feature, sweep_base=None, is_rare=True)
_fused = functools.partial(_listed_only, twin=terms.UNFUSED, extra_runs=1)
"""An optimization, whose results must match those of the run without it."""
_static_pass = functools.partial(_fused, needs=(SEVERAL_RANKS,), implies=("static",))


def _schedule(meaning: str) -> Feature:
    return Feature(meaning, (PIPELINE,), one_of="schedule", sweep_base="mlp-pp2")


def _resumed(meaning: str, is_rare: bool = False) -> Feature:
    return Feature(meaning, implies=("resume",), one_of="checkpoint", is_rare=is_rare)


def _zero_bubble(meaning: str) -> Feature:
    return _listed_only(
        meaning, marks=(_SPLIT_JOBS,), needs=(PIPELINE,), implies=("static",), one_of="schedule"
    )


# The order is that of the words in a case's name.
FEATURES: dict[Word, Feature] = {
    "static": Feature(
        "a static graph, through dist.to_static",
        (SEVERAL_RANKS,),
        twin=terms.IN_DYGRAPH,
        extra_runs=4,
    ),
    "parallelize": Feature(
        "placed by a dist.parallelize plan",
        (
            SEVERAL_RANKS,
            Requirement(
                lambda case: not case.sp,
                "has sequence-parallel plans that need a model written for their transposes",
            ),
            Requirement(
                lambda case: case.zero < 2 or not case.mastergrad,
                "adds the sharding hooks before amp.decorate turns master_grad on",
            ),
        ),
        one_of="placing",
        scheduled=False,
    ),
    "shardlayer": Feature("placed by dist.shard_layer", (SEVERAL_RANKS,), one_of="placing"),
    "lazy": Feature("built under LazyGuard", (SEVERAL_RANKS,), static=False),
    "loader": Feature(
        "fed by dist.shard_dataloader", (SEVERAL_RANKS,), static=False, scheduled=False
    ),
    "fthenb": _schedule("the FThenB pipeline schedule"),
    "1f1b": _schedule("the 1F1B pipeline schedule"),
    "vpp": _schedule("the interleaved pipeline schedule"),
    "zbh1": _zero_bubble("the zero-bubble pipeline schedule ZBH1"),
    "zbvpp": _zero_bubble("the interleaved zero-bubble pipeline schedule ZBVPP"),
    "tied": Feature("the output layer shares the embedding's weight", sweep_base="llama"),
    "submesh": Feature(
        "each expert lives on a sub-mesh",
        (Requirement(lambda case: case.tp == 2, "has two groups of experts, so use tp2"),),
        static=False,
        scheduled=False,
        sweep_base="moe",
        is_rare=True,
    ),
    "sgd": Feature("SGD in place of AdamW"),
    "tinylr": Feature("a learning rate so small that only master weights move"),
    "groups": Feature(
        "two parameter groups, with their own learning rates and decay",
        (
            Requirement(
                lambda case: not case.zero, "makes parameter groups, which sharding does not take"
            ),
        ),
        excludes={
            "parallelize": "dist.parallelize drops an optimizer's parameter groups",
            "minimize": "Paddle's Optimizer.minimize does not take parameter groups",
            "clip": "Paddle clips each parameter group by its own norm, so there is no global norm",
        },
        static=False,
    ),
    "clip": Feature("clipping by global norm"),
    "biggrad": Feature(
        "gradients whose norm is in the thousands",
        one_of="loss factor",
        sweep_base="mlp-clip",
        is_rare=True,
    ),
    "accum": Feature("each batch in four micro-batches"),
    "ragged": Feature("rows with unequal numbers of labels", scheduled=False),
    "dropout": Feature(
        "dropout",
        excludes={"relayout": _NO_BASELINE, "ref64": _NO_BASELINE},
        static=False,
        scheduled=False,
        extra_runs=1,
    ),
    "recompute": Feature(
        "blocks are recomputed in the backward pass",
        twin=terms.NOT_RECOMPUTED,
        extra_runs=1,
    ),
    "nonreentrant": Feature(
        "recompute with use_reentrant=False", implies=("recompute",), static=False
    ),
    "lists": Feature("custom_white_list and custom_black_list", (AMP,)),
    "excluded": Feature("excluded_layers, and so gradients of mixed dtypes", (O2,), static=False),
    "nested": Feature(
        "the loss under a disabled auto_cast that names the other half dtype",
        (AMP,),
        static=False,
        scheduled=False,
        is_rare=True,
    ),
    "nopromote": Feature("auto_cast with use_promote=False", (O2,), static=False),
    "legacylinear": Feature(
        "FLAGS_use_legacy_linear, so that a bias's gradient is partial", (O2,), is_rare=True
    ),
    "overflow": Feature("overflows, each on one rank", (SCALER,)),
    "underflow": Feature(
        "gradients that fp16 cannot hold without scaling",
        (
            SCALER,
            Requirement(
                lambda case: case.level != "O2" or case.mastergrad,
                "is lost when O2 unscales gradients in fp16, by design, so add mastergrad",
            ),
        ),
        one_of="loss factor",
    ),
    "minimize": Feature(
        "scaler.minimize in place of step and update", (SCALER,), one_of="update", static=False
    ),
    "unscale": Feature(
        "scaler.unscale_ before the step", (SCALER,), one_of="update", static=False, is_rare=True
    ),
    "release": Feature("clear_grad(set_to_zero=False)", static=False),
    "repeat": Feature(
        "run twice, which must give the same bits", twin=terms.REPEATED, extra_runs=1
    ),
    "resume": Feature(
        "saved on the way, then loaded in place by new ranks",
        static=False,
        scheduled=False,
        twin=terms.UNBROKEN,
        extra_runs=1,
    ),
    "setstate": _resumed("resumed through set_state_dict"),
    "relayout": Feature(
        "resumed under another layout",
        (SEVERAL_RANKS,),
        implies=("resume",),
        cancels=terms.UNBROKEN,
    ),
    "resave": _resumed("saved over a checkpoint of another layout", is_rare=True),
    "onedict": _resumed("resumed from one nested state dict", is_rare=True),
    "peek": Feature(
        "the optimizer's state_dict is read before the first step",
        (SEVERAL_RANKS,),
        static=False,
        scheduled=False,
        is_rare=True,
    ),
    "ref64": Feature("judged against float64, which measures fp32's own error too"),
    "llmlists": _listed_only(
        "lookup_table on the white list and reduce_sum on the black one, as PaddleNLP has them",
        marks=("embedding in half", "sum in fp32"),
        needs=(AMP,),
        excludes={"lists": "lists and llmlists both set the custom lists, so keep one"},
    ),
    "withlora": _listed_only(
        "LoRA: low-rank adapters and the output layer train, and all else is frozen",
        excludes={"tied": "the output layer trains, and the embedding does not"},
    ),
    "alltoall": _listed_only(
        "tokens reach their experts through the all-to-all of FLAGS_enable_moe_utils",
        marks=("expert all-to-all",),
        needs=(TENSOR_PARALLEL,),
        excludes={
            "submesh": "submesh and alltoall both place the experts, so keep one",
            "relayout": "the experts of alltoall run under tp only, so there is no other layout",
        },
        static=False,
    ),
    "ring": _listed_only(
        "ring attention, in place of context parallelism's all-to-all",
        marks=("ring attention",),
        needs=(AMP, Requirement(lambda case: case.cp == 2, "is sized for two ranks, so use cp2")),
        implies=("flashattn",),
    ),
    "refined": _listed_only(
        "static recompute that keeps the results of matmuls",
        marks=("recomputed ops", "kept matmuls"),
        implies=("static", "recompute"),
    ),
    "syncshared": _listed_only(
        "each stage of a static graph keeps its own copy of the tied weight",
        marks=("shared parameter",),
        needs=(PIPELINE,),
        # Under 1F1B its all-reduce precedes the send that the peer waits for, which deadlocks
        # without a GPU's streams.
        implies=("static", "tied", "fthenb"),
    ),
    "flashattn": _fused("flash attention", marks=("flash_attn",), needs=(AMP,)),
    "fusedrope": _fused("fused rotary positions", marks=("fused_rotary_position_embedding",)),
    "fusedffn": _fused("the fused SwiGLU of the feed-forward block", marks=("swiglu",)),
    "fusedrms": _fused("the fused RMS norm", marks=("rms_norm",)),
    "gradadd": _static_pass(
        "one op computes a Linear's gradient and adds it to the sum so far",
        marks=("fused_linear_param_grad_add",),
        needs=(
            SEVERAL_RANKS,
            Requirement(lambda case: case.micro_batches > 1, "sums micro-batches, so add accum"),
            Requirement(lambda case: case.level != "O1", "has no effect at O1, so use O2 or fp32"),
            Requirement(
                lambda case: case.zero < 3,
                "has no effect at stage 3, which scatters each gradient before the sum",
            ),
        ),
        rounds_unlike=terms.IN_DYGRAPH,  # which rounds each micro-batch's gradient before the sum
        hides_micro_batches=True,
    ),
    "splitloss": _static_pass(
        "parallel cross-entropy, over logits that stay split",
        marks=("c_softmax_with_cross_entropy",),
        needs=(SEVERAL_RANKS, TENSOR_PARALLEL),
        excludes={"tied": "splitloss splits the output layer by class, and tied does not"},
        rounds_unlike=terms.IN_DYGRAPH,  # whose loss is another op
    ),
    "tensorfusion": _fused(
        "sharding keeps the weights and the gradients in flat buffers",
        marks=("flat update",),
        needs=(ZERO_1,),
        dygraph_needs=(
            Requirement(lambda case: case.mastergrad, "keeps fp32 gradients, so add mastergrad"),
            Requirement(
                lambda case: case.pp == 1, "takes the parameters of one mesh only, so add static"
            ),
        ),
        excludes={
            word: f"tensorfusion is not tested with {word}" for word in _UNTESTED_WITH_FUSION
        },
    ),
    "zerooverlap": _fused(
        "sharding's communication overlaps with the passes",
        marks=("overlapped reduce_scatter",),
        implies=("tensorfusion",),
    ),
    "tpoverlap": _static_pass(
        "tensor parallelism's all-reduce overlaps with the backward pass",
        marks=("overlapped all_reduce",),
        needs=(SEVERAL_RANKS, TENSOR_PARALLEL),
    ),
    "sendoverlap": _static_pass(
        "a pipeline's sends overlap with its passes",
        marks=("overlapped send_v2",),
        needs_schedule=True,
    ),
    "splitbackward": _static_pass(
        "the weights' gradients are computed after the activations', in jobs of their own",
        marks=(_SPLIT_JOBS,),
        needs=(
            SEVERAL_RANKS,
            Requirement(
                lambda case: case.pp == 4, "needs as many stages as micro-batches, so use pp4"
            ),
        ),
        implies=("static", "vpp"),
        hides_micro_batches=True,
    ),
    "cinn": _static_pass(
        "compiled by CINN",
        marks=("jit_kernel",),
        gpu_only="needs a GPU, as CINN is built only for GPUs",
    ),
    "memory": _listed_only(
        "measures that the sharding stage, and recompute, lower the bytes that a rank holds",
        needs=(
            Requirement(lambda case: case.zero, "compares sharding stages, so add dp2-zero1"),
            Requirement(
                lambda case: case.zero > 1 or case.level == "O2" or not case.has("sgd"),
                "has nothing to measure at stage 1 with sgd, whose only state is O2's masters",
            ),
        ),
        excludes={
            "resume": "a resumed run is not measured",
            "tensorfusion": "stage 0 has no buffers",
        },
        twin=terms.STAGE_BEFORE,
        extra_runs=1,
    ),
    "fleet": _listed_only(
        "trained through fleet, or through group_sharded_parallel at stages 2 and 3",
        needs=(
            SEVERAL_RANKS,
            Requirement(
                lambda case: case.zero < 2 or case.tp == case.pp == 1,
                "is tested with tp or pp only up to sharding stage 1",
            ),
            Requirement(
                lambda case: case.tp == 1 or case.model != "llama",
                "does not split attention's heads, so use mlp with tp",
            ),
        ),
        excludes={
            word: f"fleet is not tested with {word}"
            for word in get_args(Word)
            if word not in _TESTED_WITH_FLEET
        },
        hides_micro_batches=True,
        twin=terms.AUTO_PARALLEL,
        extra_runs=1,
    ),
    "splitparam": _listed_only(
        "fleet's stage 1 shards flat buffers, not whole parameters",
        needs=(ZERO_1,),
        implies=("fleet",),
    ),
}


def family(name: str) -> frozenset[Word]:
    return frozenset(word for word, feature in FEATURES.items() if feature.one_of == name)


SCHEDULES = family("schedule")
TWINS = {feature.twin.name: feature.twin for feature in FEATURES.values() if feature.twin}
