"""Random numbers follow from the seed, differ from call to call, and can be replayed."""

import contextlib
import random

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddle.distributed.fleet.utils import recompute

from ampcheck.contracts.bench import contract, to_numpy

_SIZE, _RATE, _TRACKED = 1024, 0.25, "ampcheck"


def _mask(seed=None):
    if seed is not None:
        paddle.seed(seed)
    return paddle.nn.functional.dropout(paddle.ones([_SIZE]), _RATE).tolist()


def _tracked_mask():
    with get_rng_state_tracker().rng_state(_TRACKED):
        return _mask()


@contextlib.contextmanager
def _tracked_state():
    get_rng_state_tracker().add(_TRACKED, 7919)
    try:
        yield
    finally:
        get_rng_state_tracker().reset()


@contract(on=["single"])
def test_seeded_dropout(bench):
    """A dropout mask follows from the seed, changes with each call, and keeps the mean."""
    first, second = _mask(seed=0), _mask()
    yield "two calls in a row give different masks", first != second, True
    state, third = paddle.get_rng_state(), _mask()
    paddle.set_rng_state(state)
    yield "set_rng_state brings a mask back", _mask() == third, True
    yield "another seed gives another mask", _mask(seed=1) != first, True
    yield "the same seed gives the same mask", _mask(seed=0) == first, True
    yield "the kept values are scaled up", max(first), 1 / (1 - _RATE)
    # The mean of the factors has a standard deviation of 0.018.
    yield "dropout keeps its share of the values", abs(np.mean(first) - 1) < 0.15, True


@contract(on=["single"])
def test_tracked_random_state(bench):
    """A state of the RNG tracker advances, and neither changes nor repeats the global state."""
    untracked = [_mask(seed=0), _mask()]
    _mask(seed=0)
    with _tracked_state():
        tracked = _tracked_mask()
        yield "the global state is unchanged", _mask() == untracked[1], True
        yield "the tracked state draws its own numbers", tracked not in untracked, True
        yield "the tracked state advances", _tracked_mask() != tracked, True


@contract(on=["single"])
def test_recomputed_random_numbers(bench):
    """Recompute repeats the forward pass's random numbers, and does not change later ones."""
    draws = []

    def draw(x=None):
        draws.append([_mask(), _tracked_mask(), np.random.random(), random.random()])
        return None if x is None else x * x

    with _tracked_state():
        for reentrant in (True, False):
            draws.clear()
            y = recompute(draw, bench.tensor([1.0], requires_grad=True), use_reentrant=reentrant)
            draw()  # as a later layer would
            y.backward()
            draw()
            sources = ("Paddle", "the RNG tracker", "NumPy", "Python")
            for source, first, between, again, after in zip(sources, *draws, strict=True):
                claim = f"with use_reentrant={reentrant}, {source}"
                yield f"{claim} repeats the block's numbers", again == first, True
                yield f"{claim} draws new numbers afterwards", after not in (first, between), True


@contract(on=["dp2", "tp2"])
def test_shuffled_shards(bench):
    """Under shuffling, the data-parallel ranks together read each row once, in a new order."""
    rows = paddle.io.TensorDataset([paddle.arange(64, dtype="float32").reshape([-1, 1])])
    loader = paddle.io.DataLoader(rows, batch_size=16, shuffle=True)
    loader, epochs = dist.shard_dataloader(loader, bench.mesh, shard_dims="dp"), []
    np.random.seed(dist.get_rank())  # the order must not depend on a rank's own random state
    for epoch in range(2):
        loader.batch_sampler.set_epoch(epoch)
        epochs.append([int(row) for batch in loader() for row in to_numpy(batch[0]).ravel()])
        by_rank = []
        dist.all_gather_object(by_rank, epochs[-1])
        parts, peers = by_rank[:: bench.case.tp], by_rank[: bench.case.tp]
        yield "each row is read once", sorted(np.ravel(parts)), list(range(64))
        yield "tensor-parallel peers read the same rows", peers[-1], peers[0]
    yield "the rows are shuffled", epochs[0] != sorted(epochs[0]), True
    yield "each epoch has a new order", epochs[0] != epochs[1], True
