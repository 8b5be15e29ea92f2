"""Contracts that go wrong in each possible way."""

import os
import time

import paddle.distributed as dist

from ampcheck.contracts.bench import contract

left_behind = []


@contract(on=["dp2"])
def test_wrong_on_one_rank(bench):
    """Every rank is rank 0."""
    yield "it is rank 0", dist.get_rank(), 0


@contract(on=["dp2"])
def test_raises(bench):
    """It raises after a claim."""
    yield "it begins", 1, 1
    raise KeyError("lost")


@contract(on=["dp2"])
def test_dies(bench):
    """It kills a rank."""
    yield "it lives", dist.get_rank() and os.abort(), 0


@contract(on=["dp2"])
def test_hangs(bench):
    """A rank sleeps."""
    yield "it ends", time.sleep(999 * dist.get_rank()), None


@contract(on=["dp2"])
def test_leaves_state(bench):
    """It passes, and changes the process."""
    left_behind.append(1)
    yield "it has a mesh", bench.mesh.process_ids, [0, 1]


@contract(on=["dp2"])
def test_needs_a_clean_process(bench):
    """It passes only alone."""
    yield "nothing is left behind", left_behind, []


@contract(on=["dp2"])
def test_claims_nothing(bench):
    """It yields nothing."""
    yield from ()


@contract(since="999")
def test_too_new(bench):
    """No Paddle has it yet."""
    yield "it ran", True, False
