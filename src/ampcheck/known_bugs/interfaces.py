"""Signs of the bugs that only contracts meet: in what loops do, and in less common APIs."""

from ampcheck.cases.case import Case
from ampcheck.known_bugs.signs import MIXED_DTYPES, NO_MEMORY, Cases, Sign, breaks


def _breaks(experiment: str, hits: Cases, error: str = "") -> tuple[Sign]:
    symptom = breaks(experiment, error=error)
    return (Sign(lambda case: case.has("contracts") and hits(case), symptom),)


def _is_split(case: Case) -> bool:
    return case.ranks > 1


def _is_dp2(case: Case) -> bool:
    return case.dp == case.ranks == 2


def _is_tp2(case: Case) -> bool:
    return case.tp == case.ranks == 2


SIGNS = {
    "clear-grad-keeps-main-grad": _breaks("discarded-gradients", lambda case: case.dp > 1),
    "deepcopy-keeps-one-shard": _breaks("copied-shards", _is_split),
    "parallelize-drops-groups": _breaks("planned-groups", lambda case: case.dp > 1),
    "fully-shard-loses-micro-batch": _breaks("fused-accumulation", _is_dp2),
    "fully-shard-counts-replicas": _breaks("fused-replicas", _is_dp2),
    "ring-conv-drops-bias": _breaks("spatial-bias", lambda case: case.tp == 2),
    "astype-casts-nothing": _breaks("layer-astype", lambda _: True),
    "ring-conv-raises-at-o1": _breaks(
        "spatial-casts", lambda case: case.tp == 2, f"OSError: .*({MIXED_DTYPES})"
    ),
    "released-gradient-breaks-step": _breaks(
        "released-gradients",
        _is_split,
        f"{NO_MEMORY}|NotImplementedError: .*DistTensor is not defined yet",
    ),
    "split-point-matches-prefix": _breaks("pipeline-names", _is_tp2),
    "auto-dp-rejects-stage-1": _breaks(
        "automatic-sharding", _is_dp2, "AssertionError: when reshard fake replicated grad"
    ),
    "local-map-needs-placements": _breaks(
        "mapped-by-default", _is_split, "UnboundLocalError: .*variable 'in_placement'"
    ),
    "split-point-rejects-tuples": _breaks(
        "pipeline-plans", _is_tp2, "TypeError: 'tuple' object does not support item assignment"
    ),
    "dense-index-rejects-dicts": _breaks(
        "loader-arguments",
        lambda case: case.ranks == 2,
        "AttributeError: 'dict' object has no attribute 'append'",
    ),
    "shard-layer-saves-caches": _breaks("placed-caches", _is_split),
}
