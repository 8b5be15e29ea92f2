"""Bugs in placing, saving and loading state."""

from ampcheck.known_bugs.entry import KnownBug, Sign
from ampcheck.known_bugs.terms import DRIFT
from ampcheck.models import MODELS

BUGS = (
    KnownBug(
        "state-dict-takes-a-step",
        "A sharded optimizer's state_dict takes a step, if none has been taken",
        (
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
    ),
    KnownBug(
        "resave-keeps-old-metadata",
        "A second save to one path leaves the first one's metadata",
        (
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
    ),
    KnownBug(
        "load-rejects-nested-dicts",
        "load_state_dict rejects the nested dicts that save_state_dict accepts",
        (
            Sign(
                lambda case: case.has("onedict"),
                r"\[run/raised\].*should be a paddle\.Tensor.* in check_resumable_locally",
            ),
        ),
        ">3.2.0",
    ),
    KnownBug(
        "set-value-raises-off-mesh",
        "set_state_dict raises on every rank that is outside a parameter's mesh",
        (
            Sign(
                lambda case: case.has("setstate") and (case.pp > 1 or case.has("submesh")),
                r"\[run/raised\].*memory's size is 0.* in set_value",
            ),
        ),
    ),
    KnownBug(
        "shard-layer-counts-tensor-dims",
        "shard_layer replicates with one placement for each tensor dim, not each mesh axis",
        (
            Sign(
                lambda case: case.has("shardlayer") and case.has("lazy"),
                r"\[run/raised\].*IndexError.* in determinate_rng",
            ),
        ),
    ),
)
