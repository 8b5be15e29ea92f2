"""recompute with the signatures of real blocks, which take and give more than one tensor."""

import functools
from typing import Any

import paddle
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.incubate.distributed.fleet import recompute_sequential

from ampcheck.record.recorder import dtype_name
from ampcheck.train.contracts.bench import GRADIENT, WEIGHT, Bench, Claims


def _block(x: Any, mask: Any, pair: Any, gain: float = 1.0, shift: Any = None) -> Any:
    return x * x * mask * gain + pair[0] * x, mask * 2, pair[1] * shift * x


def _gradients(bench: Bench, call: Any) -> list[Any]:
    x, first, second, shift = (bench.tensor(WEIGHT * n, requires_grad=True) for n in (1, 2, 3, 4))
    one, _, other = call(x, bench.tensor(GRADIENT), (first, second), shift=shift, gain=3.0)
    (one + other * other).sum().backward()
    return [one, other, x.grad, first.grad, second.grad, shift.grad]


def signatures(bench: Bench) -> Claims:
    wanted = _gradients(bench, _block)
    for reentrant in (True, False):
        for preserve in (True, False):
            options = {"use_reentrant": reentrant, "preserve_rng_state": preserve}
            actual = _gradients(bench, functools.partial(recompute, _block, **options))
            yield f"keywords, tuples and several outputs survive {options}", actual, wanted


def casts_without_random_state(bench: Bench) -> Claims:
    for reentrant in (True, False):
        dtypes: list[str] = []

        def block(x: Any, dtypes: list[str] = dtypes) -> Any:
            dtypes.append(dtype_name(product := paddle.matmul(x, x)))
            return product

        with paddle.amp.auto_cast(dtype=bench.half):
            x = bench.tensor([[2.0]], requires_grad=True)
            y = recompute(block, x, use_reentrant=reentrant, preserve_rng_state=False)
        y.astype("float32").sum().backward()
        claim = f"use_reentrant={reentrant} casts both passes when it keeps no random state"
        yield claim, dtypes, [bench.case.dtype] * 2


class _Link(nn.Layer):
    """Gives a tuple: recompute_sequential would unpack a bare tensor into its rows."""

    def forward(self, x: Any) -> Any:
        return (1.5 * (x[0] if isinstance(x, tuple) else x),)


def sequential(bench: Bench) -> Claims:
    """Five layers do not divide into two segments."""
    layers = nn.Sequential(*(_Link() for _ in range(5)))
    results = []
    for call in (functools.partial(recompute_sequential, {"segments": 2}, layers), layers):
        x = bench.tensor(WEIGHT, requires_grad=True)
        (y,) = call(x)
        y.sum().backward()
        results.append([y, x.grad])
    yield "recompute_sequential runs each layer once", results[0], results[1]


def reused_block(bench: Bench) -> Claims:
    """One weight serves a block inside a block, the block around it, and a layer outside both."""

    def gradients(call: Any, nested_call: Any) -> list[Any]:
        weight, x = bench.parameter(), bench.tensor(GRADIENT, requires_grad=True)

        def inner(x: Any) -> Any:
            return paddle.tanh(x * weight)

        def outer(x: Any) -> Any:
            return nested_call(inner, x + weight) * x

        (call(outer, call(outer, x)) * weight).sum().backward()
        return [weight.grad, x.grad]

    def directly(block: Any, x: Any) -> Any:
        return block(x)

    wanted = gradients(directly, directly)
    yield "nested blocks add up their gradients", gradients(recompute, recompute), wanted
    # Paddle refuses to nest this kind.
    actual = gradients(functools.partial(recompute, use_reentrant=False), directly)
    yield "a block that is used twice without reentry adds up its gradients", actual, wanted


def offloaded_inputs(bench: Bench) -> Claims:
    if bench.mesh is not None:  # Offloading swaps buffers, which is made for plain tensors.
        return
    actual = _gradients(bench, functools.partial(recompute, _block, offload_indices=[0, 1]))
    yield "offloaded inputs get their gradients", actual, _gradients(bench, _block)


def recomputed_backward(bench: Bench) -> Claims:
    """A pipeline or a user may start the backward pass under auto_cast."""
    full, dtypes = paddle.ones([1, 1]), set()
    weight = bench.parameter()
    weight.register_hook(lambda _: dtypes.add(dtype_name(paddle.matmul(full, full))))
    with paddle.amp.auto_cast(dtype=bench.half):
        recompute(lambda x: x * weight, bench.tensor(WEIGHT, requires_grad=True)).sum().backward()
    yield "a recomputed block's backward pass runs outside auto_cast", sorted(dtypes), ["fp32"]


EXPERIMENTS = (
    *(signatures, casts_without_random_state, sequential),
    *(reused_block, offloaded_inputs, recomputed_backward),
)
