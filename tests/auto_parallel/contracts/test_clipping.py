"""The clips' other arguments and kinds. SGD at a rate of 1 shows the clipped gradient."""

import numpy as np
from paddle import nn
from paddle.optimizer import SGD

from ampcheck.contracts.bench import GRADIENT, WEIGHT, contract, whole
from ampcheck.record.halves import rounded

_NORM = float(np.linalg.norm(GRADIENT))


def _clipped(bench, clip, factor=1.0):
    """Of three gradients, GRADIENT times 3, 100 and 4. The middle one is exempt from clipping."""
    weights = [bench.parameter(), bench.parameter(need_clip=False), bench.parameter()]
    optimizer = bench.optimizer(SGD(1.0, weights, grad_clip=clip))
    bench.step(optimizer, weights, [GRADIENT * size * factor for size in (3, 100, 4)])
    return [WEIGHT - whole(weight) for weight in weights]


@contract
def test_by_global_norm(bench):
    """The norm is brought within the limit, apart from need_clip=False."""
    for skips in (False, True):
        for limit, share in ((2.5, 0.5), (7.0, 1.0)):
            clip = nn.ClipGradByGlobalNorm(limit * _NORM, auto_skip_clip=skips)
            claim = (
                f"with auto_skip_clip={skips}, a global norm {5 / limit:.2g} times the limit is "
                "brought within it, apart from parameters with need_clip=False"
            )
            yield claim, _clipped(bench, clip), [GRADIENT * n for n in (3 * share, 100, 4 * share)]
    clipped = _clipped(bench, nn.ClipGradByGlobalNorm(1.0), factor=0.0)
    yield "gradients of zero stay zero under the clip", clipped, [0 * GRADIENT] * 3


@contract
def test_tiny_norm(bench):
    """Tiny gradients are clipped like any others.

    An epsilon beside the norm would show here.
    """
    weight, size = bench.parameter(), 2.0**-24
    optimizer = SGD(1 / size, [weight], grad_clip=nn.ClipGradByGlobalNorm(size * _NORM / 2))
    bench.step(bench.optimizer(optimizer), [weight], [GRADIENT * size])
    yield "tiny gradients are clipped like any others", weight, WEIGHT - GRADIENT / 2


@contract
def test_by_value_and_by_norm(bench):
    """One clip bounds each value, and the other each tensor's norm."""
    wanted = [np.clip(3 * GRADIENT, -2, 7), 100 * GRADIENT, np.clip(4 * GRADIENT, -2, 7)]
    yield "ClipGradByValue bounds each value", _clipped(bench, nn.ClipGradByValue(7, -2)), wanted
    wanted = [GRADIENT * size for size in (3, 100, 3.5)]
    yield "ClipGradByNorm bounds each norm", _clipped(bench, nn.ClipGradByNorm(3.5 * _NORM)), wanted


@contract
def test_groups_and_decay(bench):
    """A group's own clip counts, and the decay is added after it."""
    weights = [bench.parameter(), bench.parameter()]
    groups = [{"params": [weight]} for weight in weights]
    groups[1]["grad_clip"] = nn.ClipGradByGlobalNorm(_NORM / 4)
    optimizer = SGD(1.0, groups, grad_clip=nn.ClipGradByGlobalNorm(_NORM / 2))
    bench.step(bench.optimizer(optimizer), weights)
    wanted = [WEIGHT - GRADIENT / 2, WEIGHT - GRADIENT / 4]
    yield "a group is clipped by its own clip, or else the optimizer's", weights, wanted
    weight = bench.parameter()
    optimizer = SGD(1.0, [weight], 0.25, nn.ClipGradByGlobalNorm(_NORM / 2))
    bench.step(bench.optimizer(optimizer), [weight])
    yield "the decay is added after the clip", weight, 0.75 * WEIGHT - GRADIENT / 2


@contract
def test_half_gradients(bench):
    """A clipped half gradient is as exact as its dtype allows.

    The norm is exact and the values are powers of two, so only one rounding can occur.
    """
    gradient, half = np.array([2.0, -2.0, 2.0, 2.0]), bench.case.dtype
    for share in (1 / 3, 0.7, 0.9):
        weight = bench.parameter(bench.half)
        optimizer = SGD(1.0, [weight], None, nn.ClipGradByGlobalNorm(4 * share), True)
        bench.step(bench.optimizer(optimizer), [weight], [gradient])
        masters = optimizer.state_dict().get("master_weights", {}).values()
        clipped = [rounded(WEIGHT - whole(master), half) for master in masters]
        claim = "a clipped half gradient is as exact as its dtype allows"
        yield claim, clipped, [rounded(share * gradient, half)]
