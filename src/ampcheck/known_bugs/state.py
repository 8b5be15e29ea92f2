"""Bugs in placing, saving and loading state."""

from ampcheck.cases.model_refs import MODELS
from ampcheck.known_bugs.entry import Sign
from ampcheck.known_bugs.terms import DRIFT

SIGNS = {
    "state-dict-takes-a-step": (
        Sign(
            lambda case: case.has("peek") and not case.has("sgd"),
            r"\[(placements/initial-weight|updates/weight)\]",
            DRIFT,
        ),
        # That step leaves an empty gradient on a parameter that the model never uses.
        Sign(
            lambda case: case.has("resume") and case.model not in MODELS,
            r"\[run/raised\].*(holds no memory|is not defined yet).* in _update\n",
            is_certain=False,
        ),
    ),
    "resave-keeps-old-metadata": (
        Sign(
            lambda case: case.has("resave") and case.ranks > 1,
            r"\[run/raised\].*(KeyError|must be equal with out shape).*flex_checkpoint/dcp/",
        ),
        Sign(
            lambda case: case.has("resave") and case.ranks > 1,
            r"\[checkpoint/tensor-not-restored\]",
            ("checkpoint/differs", *DRIFT),
        ),
    ),
    "load-rejects-nested-dicts": (
        Sign(
            lambda case: case.has("onedict"),
            r"\[run/raised\].*should be a paddle\.Tensor.* in check_resumable_locally",
        ),
    ),
    "set-value-raises-off-mesh": (
        Sign(
            lambda case: case.has("setstate") and (case.pp > 1 or case.has("submesh")),
            r"\[run/raised\].*memory's size is 0.* in set_value",
        ),
    ),
    "shard-layer-counts-tensor-dims": (
        Sign(
            lambda case: case.has("shardlayer") and case.has("lazy"),
            r"\[run/raised\].*IndexError.* in determinate_rng",
        ),
    ),
}
