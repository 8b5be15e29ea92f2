"""Random numbers follow from the seed, differ from call to call, and can be replayed."""

from ampcheck.checks.evidence import Evidence, Results
from ampcheck.checks.needs import Stage, declare, feature, probe

PROPERTIES = {
    "seed_repeats": "the same seed gave another dropout mask",
    "seeds_differ": "two seeds gave the same dropout mask",
    "state_advances": "two dropout calls in a row gave the same mask",
    "state_restores": "set_rng_state did not bring the mask back",
    "rate": "dropout did not keep its share of the values, scaled up",
    "tracker_is_separate": "a tracked state changed the global one, or repeats it",
    "tracker_advances": "a tracked state gave the same mask twice",
    "recompute_replays": "recompute drew other numbers than the forward pass",
    "recompute_leaves_no_trace": "recompute changed the random state that follows it",
}


@declare("randomness", Stage.INPUTS, feature("dropout"), probe("randomness"))
def check(evidence: Evidence) -> Results:
    for name, message in PROPERTIES.items():
        seen = [rank.probes.randomness for rank in evidence.trace.ranks]
        if ranks := [rank for rank, holds in enumerate(seen) if not getattr(holds, name)]:
            yield evidence.finding(f"randomness/{name.replace('_', '-')}", message, ranks=ranks)
