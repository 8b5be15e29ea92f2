"""Random numbers follow from the seed, move on as they are drawn, and can be put back."""

from ampcheck.checks.evidence import Evidence, Results
from ampcheck.checks.needs import declare, feature, probe

PROPERTIES = {
    "seed repeats": "the same seed gave another dropout mask",
    "seeds differ": "two seeds gave the same dropout mask",
    "state advances": "two dropout calls in a row gave the same mask",
    "state restores": "set_rng_state did not bring the mask back",
    "rate": "dropout did not keep its share of the values, scaled up",
    "tracker is separate": "a tracked state changed the global one, or repeats it",
    "tracker advances": "a tracked state gave the same mask twice",
    "recompute replays": "recompute drew other numbers than the forward pass",
    "recompute leaves no trace": "recompute changed the random state that follows it",
}


@declare("randomness", feature("dropout"), probe("randomness", list(PROPERTIES)))
def check(evidence: Evidence) -> Results:
    for name, message in PROPERTIES.items():
        seen = [rank.probes["randomness"] for rank in evidence.trace.ranks]
        if ranks := [rank for rank, holds in enumerate(seen) if not holds[name]]:
            yield evidence.finding(f"randomness/{name.replace(' ', '-')}", message, ranks=ranks)
