"""Draws dropout masks in several situations, for checks/randomness.py."""

import random
from typing import Any

import numpy as np
import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddle.distributed.fleet.utils import recompute

from ampcheck.record.probes import Randomness
from ampcheck.thresholds import DROPOUT_MEAN_TOLERANCE

_SIZE, _RATE, _TRACKED = 1024, 0.25, "ampcheck"


def _mask() -> list[float]:
    return list(paddle.nn.functional.dropout(paddle.ones([_SIZE]), _RATE).tolist())


def _seeded_mask(seed: int) -> list[float]:
    paddle.seed(seed)
    return _mask()


def _tracked_mask() -> list[float]:
    with get_rng_state_tracker().rng_state(_TRACKED):
        return _mask()


def _draw_from_every_source() -> list[Any]:
    return [_mask(), _tracked_mask(), np.random.random(), random.random()]


def has_drawn(seed: int) -> bool:
    """Return whether anything has drawn from Paddle's generator since `paddle.seed(seed)`."""
    following = paddle.rand([8]).tolist()
    paddle.seed(seed)
    return bool(following != paddle.rand([8]).tolist())


def observe(seed: int) -> Randomness:
    """Test each property. This changes the random state, so call it after the training."""
    first, second = _seeded_mask(seed), _mask()
    state, third = paddle.get_rng_state(), _mask()
    paddle.set_rng_state(state)
    restored, other_seed, same_seed = _mask(), _seeded_mask(seed + 1), _seeded_mask(seed)
    get_rng_state_tracker().add(_TRACKED, seed + 7919)
    tracked, untracked, next_tracked = _tracked_mask(), _mask(), _tracked_mask()
    replays, traceless = zip(*(_recompute(reentrant) for reentrant in (True, False)), strict=True)
    keeps_mean = abs(np.mean(first) - 1) < DROPOUT_MEAN_TOLERANCE
    return Randomness(
        seed_repeats=same_seed == first,
        seeds_differ=other_seed != first,
        state_advances=first != second,
        state_restores=restored == third,
        rate=bool(keeps_mean and np.isclose(max(first), 1 / (1 - _RATE))),
        tracker_is_separate=untracked == second and tracked not in (first, second),
        tracker_advances=next_tracked != tracked,
        recompute_replays=all(replays),
        recompute_leaves_no_trace=all(traceless),
    )


def _recompute(reentrant: bool) -> tuple[bool, bool]:
    """Return whether recompute repeats its draws, and whether later draws are new."""
    draws = []

    def block(x: Any) -> Any:
        draws.append(_draw_from_every_source())
        return x * x

    x = paddle.ones([1])
    x.stop_gradient = False
    y = recompute(block, x, use_reentrant=reentrant)
    between = _draw_from_every_source()  # as a later layer would
    y.backward()
    after = _draw_from_every_source()
    repeats = any(
        new == old
        for earlier in (draws[0], between)
        for new, old in zip(after, earlier, strict=True)
    )
    return len(draws) == 2 and draws[0] == draws[1], not repeats
