"""Signs of the bugs that only contracts meet: in what loops do, and in less common APIs."""

from ampcheck.cases.case import Case
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.known_bugs.signs import Cases, Sign, found


def _breaks(experiment: str, hits: Cases, claim: str, most: int = 1) -> tuple[Sign]:
    """The first broken claim has the words `claim`, and at most so many are broken."""

    def is_that(finding: Finding, _: Verdict) -> bool:
        facts = finding.facts
        return claim in str(facts.get("claim")) and float(facts.get("count", 0)) <= most

    symptom = found(f"contracts/{experiment}", where=is_that)
    return (Sign(lambda case: case.has("contracts") and hits(case), symptom),)


def _is_split(case: Case) -> bool:
    return case.ranks > 1


def _is_dp2(case: Case) -> bool:
    return case.dp == case.ranks == 2


SIGNS = {
    "clear-grad-keeps-main-grad": _breaks(
        "discarded-gradients", lambda case: case.dp > 1, "master_grad, stage 2: gradients", 2
    ),
    "deepcopy-keeps-one-shard": _breaks("copied-shards", _is_split, "a deep copy"),
    "parallelize-drops-groups": _breaks("planned-groups", lambda case: case.dp > 1, "keeps"),
    "fully-shard-loses-micro-batch": _breaks("fused-accumulation", _is_dp2, "trains"),
    "fully-shard-counts-replicas": _breaks("fused-replicas", _is_dp2, "trains"),
    "ring-conv-drops-bias": _breaks("spatial-bias", lambda case: case.tp == 2, "output"),
    "astype-casts-nothing": _breaks("layer-astype", lambda _: True, "casts"),
    "ring-conv-raises-at-o1": _breaks("spatial-casts", lambda case: case.tp == 2, "runs"),
    "released-gradient-breaks-step": _breaks("released-gradients", _is_split, "runs", 5),
    "split-point-matches-prefix": _breaks(
        "pipeline-names", lambda case: case.tp == case.ranks == 2, "a stage ends"
    ),
    "auto-dp-rejects-stage-1": _breaks("automatic-sharding", _is_dp2, "runs"),
    "local-map-needs-placements": _breaks("mapped-by-default", _is_split, "runs"),
    "split-point-rejects-tuples": _breaks(
        "pipeline-plans", lambda case: case.tp == case.ranks == 2, "blocks runs"
    ),
    "dense-index-rejects-dicts": _breaks("loader-arguments", lambda case: case.ranks == 2, "runs"),
    "shard-layer-saves-caches": _breaks("placed-caches", _is_split, "keeps a cache"),
}
