"""Draws dropout masks in several situations, for checks/randomness.py."""

import random
from typing import Any

import numpy as np
import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddle.distributed.fleet.utils import recompute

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
    """Whether anything has drawn from Paddle's generator since `paddle.seed(seed)`."""
    following = paddle.rand([8]).tolist()
    paddle.seed(seed)
    return bool(following != paddle.rand([8]).tolist())


def observe(seed: int) -> dict[str, bool]:
    """Whether each property holds. It spends the random state, so it comes after the training."""
    first, second = _seeded_mask(seed), _mask()
    state, third = paddle.get_rng_state(), _mask()
    paddle.set_rng_state(state)
    holds = {
        "state advances": first != second,
        "state restores": _mask() == third,
        "seeds differ": _seeded_mask(seed + 1) != first,
        "seed repeats": _seeded_mask(seed) == first,
        "rate": bool(abs(np.mean(first) - 1) < 0.15 and np.isclose(max(first), 1 / (1 - _RATE))),
    }
    get_rng_state_tracker().add(_TRACKED, seed + 7919)
    tracked = _tracked_mask()
    holds["tracker is separate"] = _mask() == second and tracked not in (first, second)
    holds["tracker advances"] = _tracked_mask() != tracked
    replays, traceless = zip(*(_recompute(reentrant) for reentrant in (True, False)), strict=True)
    return {**holds, "recompute replays": all(replays), "recompute leaves no trace": all(traceless)}


def _recompute(reentrant: bool) -> tuple[bool, bool]:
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
