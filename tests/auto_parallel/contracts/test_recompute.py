"""recompute with the signatures of real blocks, which take and give more than one tensor."""

import functools

import paddle
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.incubate.distributed.fleet import recompute_sequential

from ampcheck.contracts.bench import GRADIENT, WEIGHT, contract
from ampcheck.record.recorder import dtype_name


def _block(x, mask, pair, gain=1.0, shift=None):
    return x * x * mask * gain + pair[0] * x, mask * 2, pair[1] * shift * x


def _gradients(bench, call):
    x, first, second, shift = (bench.tensor(WEIGHT * n, requires_grad=True) for n in (1, 2, 3, 4))
    total, _, product = call(x, bench.tensor(GRADIENT), (first, second), shift=shift, gain=3.0)
    (total + product * product).sum().backward()
    return [total, product, x.grad, first.grad, second.grad, shift.grad]


@contract
def test_signatures(bench):
    """Keywords, tuples and several outputs survive."""
    wanted = _gradients(bench, _block)
    for reentrant in (True, False):
        for preserve in (True, False):
            options = {"use_reentrant": reentrant, "preserve_rng_state": preserve}
            actual = _gradients(bench, functools.partial(recompute, _block, **options))
            yield f"keywords, tuples and several outputs survive {options}", actual, wanted


@contract
def test_casts_without_random_state(bench):
    """Both passes are cast, also when no random state is kept."""
    for reentrant in (True, False):
        dtypes = []

        def block(x, dtypes=dtypes):
            dtypes.append(dtype_name(product := paddle.matmul(x, x)))
            return product

        with paddle.amp.auto_cast(dtype=bench.half):
            x = bench.tensor([[2.0]], requires_grad=True)
            y = recompute(block, x, use_reentrant=reentrant, preserve_rng_state=False)
        y.astype("float32").sum().backward()
        claim = f"use_reentrant={reentrant} casts both passes when it keeps no random state"
        yield claim, dtypes, [bench.case.dtype] * 2


@contract(on=["single"])
def test_recomputed_level(bench):
    """A block is recomputed at the level of its forward pass.

    Only O1's black list has exp, so its dtype tells the levels apart.
    """
    for level, wanted in (("O1", "fp32"), ("O2", bench.case.dtype)):
        for reentrant in (True, False):
            dtypes = []

            def block(x, dtypes=dtypes):
                dtypes.append(dtype_name(result := paddle.exp(x)))
                return result

            with paddle.amp.auto_cast(level=level, dtype=bench.half):
                y = recompute(
                    block, bench.tensor([2.0], True).astype(bench.half), use_reentrant=reentrant
                )
            y.astype("float32").sum().backward()
            yield f"use_reentrant={reentrant} runs both passes at {level}", dtypes, [wanted] * 2


class _Link(nn.Layer):
    """Gives a tuple: recompute_sequential would unpack a bare tensor into its rows."""

    def forward(self, x):
        return (1.5 * (x[0] if isinstance(x, tuple) else x),)


@contract
def test_sequential(bench):
    """recompute_sequential runs each layer once.

    Five layers do not divide into two segments.
    """
    layers = nn.Sequential(*(_Link() for _ in range(5)))
    results = []
    for call in (functools.partial(recompute_sequential, {"segments": 2}, layers), layers):
        x = bench.tensor(WEIGHT, requires_grad=True)
        (y,) = call(x)
        y.sum().backward()
        results.append([y, x.grad])
    yield "recompute_sequential runs each layer once", results[0], results[1]


@contract
def test_reused_block(bench):
    """Nested blocks, and a block that is used twice, add up their gradients.

    One weight serves a block inside a block, the block around it, and a layer outside both.
    """

    def gradients(call, nested_call):
        weight, x = bench.parameter(), bench.tensor(GRADIENT, requires_grad=True)

        def inner(x):
            return paddle.tanh(x * weight)

        def outer(x):
            return nested_call(inner, x + weight) * x

        (call(outer, call(outer, x)) * weight).sum().backward()
        return [weight.grad, x.grad]

    def directly(block, x):
        return block(x)

    wanted = gradients(directly, directly)
    yield "nested blocks add up their gradients", gradients(recompute, recompute), wanted
    # Paddle refuses to nest this kind.
    actual = gradients(functools.partial(recompute, use_reentrant=False), directly)
    yield "a block that is used twice without reentry adds up its gradients", actual, wanted


@contract(on=["single"])
def test_offloaded_inputs(bench):
    """Offloaded inputs get their gradients.

    Offloading swaps buffers, which Paddle supports for plain tensors only.
    """
    actual = _gradients(bench, functools.partial(recompute, _block, offload_indices=[0, 1]))
    yield "offloaded inputs get their gradients", actual, _gradients(bench, _block)


@contract
def test_recomputed_backward(bench):
    """The block's backward pass runs outside auto_cast.

    A pipeline or a user may start the backward pass under auto_cast.
    """
    full, dtypes = paddle.ones([1, 1]), set()
    weight = bench.parameter()
    weight.register_hook(lambda _: dtypes.add(dtype_name(paddle.matmul(full, full))))
    with paddle.amp.auto_cast(dtype=bench.half):
        recompute(lambda x: x * weight, bench.tensor(WEIGHT, requires_grad=True)).sum().backward()
    yield "a recomputed block's backward pass runs outside auto_cast", sorted(dtypes), ["fp32"]
