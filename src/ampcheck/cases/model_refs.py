"""Descriptions of models that need no import of Paddle, and the table of built-in models."""

from dataclasses import dataclass

ABILITIES = {
    "tp": "a plan that splits parameters",
    "pp": "a plan that names the blocks",
    "sp": "activations whose dim 1 is a sequence",
    "accum": "rows that do not influence each other, which rules out batch norm",
    "recompute": "named blocks, and no batch norm, whose statistics would move twice",
    "parallelize": "a plan of whole layers, in `columns` and `rows`",
    "shardlayer": "parameters that the plan places",
    "lazy": "Xavier and constant initializers, the only ones that Paddle runs lazily on shards",
    "static": "a forward pass that converts to a static graph",
    "schedules": "an nn.Sequential whose children include the blocks",
    "ragged": "a loss that leaves out the label -100",
    "dropout": "a model that obeys BuildOptions.dropout",
    "tied": "a model that obeys BuildOptions.tied",
    "submesh": "experts that obey BuildOptions.experts_on_submeshes",
    "text": "a language model that obeys BuildOptions.vocab_size",
    "ref64": "a model and a loss that compute in float64 when their weights are float64",
    "cp": "attention with a sublayer `attention.core` that takes queries, keys and values",
    "ring": "flash attention over a multiple of 512 positions",
    "splitloss": "an output layer `head` whose weight has a row for each class",
    **dict.fromkeys(
        ("flashattn", "fusedrope", "fusedffn", "fusedrms", "withlora", "alltoall"),
        "a model that obeys that word in BuildOptions.features",
    ),
    "loader": "batches of one array of inputs and one of labels",
    "relayout": "a model that draws no random numbers, as they depend on the layout",
    "llmlists": "an nn.Embedding",
    "fleet": "an nn.Sequential whose plan splits only Linear layers, and whose rows never mix",
}
_TUNES_OPTIMIZER = ("tinylr", "groups", "clip", "biggrad", "underflow")
SETS_OPTIMIZER = ("sgd", *_TUNES_OPTIMIZER)
SETS_SCALER = ("biggrad", "underflow", "static")


@dataclass(frozen=True)
class ModelRef:
    """What the pytest process knows of a model without importing it, or Paddle."""

    name: str
    source: str
    """"package.module:attribute" or "file.py:attribute", which holds the Model."""
    supports: frozenset[str]
    always: frozenset[str] = frozenset()
    """Features that the model always has. They are left out of its cases' names."""
    ruled_out: tuple[str, ...] = ()
    """Features that its cases cannot have, because it defines its own optimizer or scaler."""
    rows: int | None = None
    """The rows of a batch. Those of a user's model are known only once its baseline has run."""


_PLAIN = "tp shardlayer loader relayout"
_EVERY_MODEL = f"{_PLAIN} pp ref64"
_SEQUENCES = f"{_EVERY_MODEL} lazy sp accum recompute ragged dropout schedules"
_LANGUAGE = f"{_SEQUENCES} parallelize static text tied llmlists"
_FUSED = "flashattn fusedrope fusedrms"
_LLAMA = f"{_LANGUAGE} {_FUSED} fusedffn cp withlora splitloss"


def _built_in(
    name: str, supports: str, always: str = "", ruled_out: tuple[str, ...] = (), rows: int = 16
) -> ModelRef:
    abilities, words = frozenset(supports.split()), frozenset(always.split())
    return ModelRef(name, f"ampcheck.models.{name}:model", abilities, words, ruled_out, rows)


MODELS = {
    model.name: model
    for model in [
        _built_in("mlp", f"{_SEQUENCES} parallelize static fleet"),
        _built_in("llama", f"{_LLAMA} fleet"),
        _built_in("gpt", _LANGUAGE, always="tied"),
        _built_in("qwen", _LLAMA),
        _built_in("moe", f"{_SEQUENCES} text submesh alltoall {_FUSED}"),
        _built_in("resnext", _EVERY_MODEL),
        _built_in("conv3d", f"{_EVERY_MODEL} accum recompute"),
        _built_in("relunet", _PLAIN, ruled_out=(*_TUNES_OPTIMIZER, "zero"), rows=32),
        _built_in("hardroute", f"{_PLAIN} accum", rows=64),
        _built_in("finetune", "tp pp shardlayer accum", ruled_out=SETS_OPTIMIZER + SETS_SCALER),
        _built_in("longllama", "tp cp loader relayout parallelize flashattn ring", rows=2),
    ]
}
BUILT_IN_SOURCES = {model.source: name for name, model in MODELS.items()}
UNDER_MOMENTUM = {"relunet"}
"""Models that use Momentum unless the case has `sgd`."""
RARE_MODELS = {"longllama", "relunet", "hardroute", "finetune"}
"""Models that run only in the cases that a test lists."""
