"""Signs of the bugs in placing, saving and loading state."""

from ampcheck.cases.case import Case
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.known_bugs.signs import (
    DRIFT,
    NO_MEMORY,
    TENSOR_METHODS,
    Sign,
    breaks,
    found,
    is_own_model,
    raised,
)

_CHECKPOINTS = "paddle.distributed.flex_checkpoint"


def _saves_twice(case: Case) -> bool:
    return case.has("resave") and case.ranks > 1


def _is_within_a_step(finding: Finding, _: Verdict) -> bool:
    """An update that is off by its own length is 2**19 of the check's roundings."""
    return float(finding.facts.get("error", 0)) <= 2**19


SIGNS = {
    "state-dict-takes-a-step": (
        Sign(
            lambda case: case.has("peek") and not case.has("sgd"),
            found("placements/initial-weight", "updates/weight", where=_is_within_a_step),
            DRIFT,
        ),
        # That step leaves an empty gradient on a parameter that the model never uses.
        Sign(
            lambda case: case.has("resume") and is_own_model(case),
            raised(NO_MEMORY, inside="paddle.optimizer"),
            certain=False,
        ),
    ),
    "resave-keeps-old-metadata": (
        Sign(_saves_twice, raised(r"KeyError: '(model|optimizer)\.", through=_CHECKPOINTS)),
        Sign(_saves_twice, found("checkpoint/tensor-not-restored"), ("checkpoint/differs", *DRIFT)),
    ),
    "load-rejects-nested-dicts": (
        Sign(
            lambda case: case.has("onedict"),
            raised(
                "ValueError: The value of state_dict should be|KeyError: '(model|optimizer)",
                inside=_CHECKPOINTS,
            ),
        ),
    ),
    "set-value-raises-off-mesh": (
        Sign(
            lambda case: case.has("setstate") and (case.pp > 1 or case.has("submesh")),
            raised(NO_MEMORY, inside=TENSOR_METHODS, through="paddle.nn.layer.layers"),
        ),
    ),
    "sharded-loader-never-restarts": (
        Sign(lambda case: case.has("contracts") and case.ranks > 1, breaks("sharded-loader")),
    ),
    "shard-layer-counts-tensor-dims": (
        Sign(
            lambda case: case.has("shardlayer") and case.has("lazy"),
            raised(
                "IndexError: list index out of range",
                inside="paddle.distributed.auto_parallel.random",
            ),
        ),
    ),
}
