"""The clips' other arguments and kinds. SGD at a rate of 1 shows the clipped gradient."""

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import mesh_of, split
from paddle import nn
from paddle.optimizer import SGD

from ampcheck.contracts.bench import GRADIENT, WEIGHT, contract, whole
from ampcheck.record.halves import rounded

_NORM = float(np.linalg.norm(GRADIENT))


def _clipped(bench, clip, factor=1.0):
    """Return the clipped GRADIENT times 3, 100 and 4. The middle one has need_clip=False."""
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


@contract(on=["single", "tp2"])
def test_mixed_gradients(bench):
    """The global norm covers gradients of every dtype."""
    gradient, half = np.array([1.0, -1.0, 1.0, 1.0]), bench.half
    for dtypes in ((half, "float32"), ("float32", "float64"), ("float64", half)):
        weights = [bench.parameter(dtype) for dtype in dtypes]
        bench.loss(weights, [3 * gradient, 4 * gradient]).backward()
        pairs = nn.ClipGradByGlobalNorm(2.5)([(weight, weight.grad) for weight in weights])
        seen = [clipped for _, clipped in pairs]
        yield f"the global norm covers {' and '.join(dtypes)}", seen, [0.75 * gradient, gradient]


@contract(on=["fp16-O1"])
def test_called_clips(bench):
    """A clip leaves out missing gradients, and handles one gradient, a scalar, or none at all."""
    idle, exempt = bench.parameter(), bench.parameter(need_clip=False)
    scalar = paddle.create_parameter([], "float32")
    for kind in (nn.ClipGradByGlobalNorm, nn.ClipGradByNorm, nn.ClipGradByValue):

        def clipped(*pairs, kind=kind):
            return [gradient.flatten() for _, gradient in kind(2.0)(list(pairs))]

        name = kind.__name__
        seen = clipped((idle, None), (scalar, bench.tensor(-8.0)))
        yield f"{name} clips a scalar, and leaves out a missing gradient", seen, [[-2]]
        seen = clipped((exempt, bench.tensor(GRADIENT)))
        yield f"{name} with nothing to clip changes nothing", [seen, clipped()], [[GRADIENT], []]


@contract(on=["fp16-O1"])
def test_sparse_gradients(bench):
    """The global norm of a sparse gradient adds up the repeats of a row first."""
    table = nn.Embedding(3, 1, sparse=True, weight_attr=nn.initializer.Constant(0.0))
    (table(paddle.to_tensor([0, 2, 0])).flatten() * bench.tensor([1, 4, 2])).sum().backward()
    SGD(1.0, table.parameters(), grad_clip=nn.ClipGradByGlobalNorm(2.5)).step()
    yield "a sparse gradient is clipped by its whole norm", table.weight, [[-1.5], [0], [-2]]


@contract(on=["dp2"])
def test_clipped_stages(bench):
    """The global norm covers every stage, whether a rank lists all parameters or only its own."""
    mesh, rank = mesh_of(pp=2, dp=1), dist.get_rank()
    for listed, stages in (("all parameters", [0, 1]), ("its own parameters", [rank])):
        pairs = [
            (split(np.float32(WEIGHT), mesh[n]), split(np.float32((3 + n) * GRADIENT), mesh[n]))
            for n in stages
        ]
        _, clipped = nn.ClipGradByGlobalNorm(2.5 * _NORM)(pairs)[stages.index(rank)]
        yield f"a stage that lists {listed} is clipped", clipped, (3 + rank) / 2 * GRADIENT
