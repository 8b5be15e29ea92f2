"""Signs of the bugs in placing, saving and loading state."""

from ampcheck.cases.case import Case
from ampcheck.known_bugs.signs import DRIFT, TENSOR_METHODS, Sign, found, is_own_model, raised

_CHECKPOINTS = "paddle.distributed.flex_checkpoint"


def _saves_twice(case: Case) -> bool:
    return case.has("resave") and case.ranks > 1


SIGNS = {
    "state-dict-takes-a-step": (
        Sign(
            lambda case: case.has("peek") and not case.has("sgd"),
            found("placements/initial-weight", "updates/weight"),
            DRIFT,
        ),
        # That step leaves an empty gradient on a parameter that the model never uses.
        Sign(
            lambda case: case.has("resume") and is_own_model(case),
            raised("RuntimeError", "ValueError", inside="paddle.optimizer"),
            certain=False,
        ),
    ),
    "resave-keeps-old-metadata": (
        Sign(
            _saves_twice, raised("AssertionError", "KeyError", "ValueError", through=_CHECKPOINTS)
        ),
        Sign(_saves_twice, found("checkpoint/tensor-not-restored"), ("checkpoint/differs", *DRIFT)),
    ),
    "load-rejects-nested-dicts": (
        Sign(
            lambda case: case.has("onedict"), raised("ValueError", "KeyError", inside=_CHECKPOINTS)
        ),
    ),
    "set-value-raises-off-mesh": (
        Sign(
            lambda case: case.has("setstate") and (case.pp > 1 or case.has("submesh")),
            raised("RuntimeError", inside=TENSOR_METHODS, through="paddle.nn.layer.layers"),
        ),
    ),
    "sharded-loader-never-restarts": (
        Sign(
            lambda case: case.has("contracts") and case.ranks > 1, found("contracts/sharded-loader")
        ),
    ),
    "shard-layer-counts-tensor-dims": (
        Sign(
            lambda case: case.has("shardlayer") and case.has("lazy"),
            raised("IndexError", inside="paddle.distributed.auto_parallel.random"),
        ),
    ),
}
