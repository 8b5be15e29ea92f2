"""Adapts a case to what its first run shows about a user's model."""

from dataclasses import replace

from ampcheck.cases.features import FEATURES
from ampcheck.cases.recipe import RunSpec
from ampcheck.launch import Unavailable
from ampcheck.record.probes import ModelTraits
from ampcheck.record.trace import Trace


def adapted(spec: RunSpec, first: Trace) -> RunSpec:
    """Raise Unavailable for a case that this model's optimizer or dropout rules out."""
    case, traits = spec.case, first.ranks[0].probes.traits or ModelTraits()
    if (optimizer := traits.unshardable) and (case.zero or case.has("parallelize")):
        raise Unavailable(
            f"this case needs dist.shard_optimizer, which takes only AdamW and SGD, and "
            f"{case.model}'s optimizer is {optimizer}"
        )
    if not traits.is_random:
        return spec
    if case.schedule or case.has("static", *FEATURES["dropout"].excludes):
        raise Unavailable(
            f"{case.model} draws random numbers, as dropout does, and in this case no fp32 run "
            "could draw the same ones"
        )
    return replace(spec, is_random=True)
