"""What recompute restores for its second pass, how often it runs a block, and what it refuses."""

import functools
import random
from unittest import mock

import paddle
from helpers import refusal, warns
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.incubate.distributed.fleet import recompute_sequential

from ampcheck.contracts.bench import GRADIENT, WEIGHT, contract
from ampcheck.record.recorder import dtype_name


def _draws(bench, draw, **options):
    """Return the draws of the forward pass, a later call, the second pass, and a last call."""
    seen = []

    def block(x):
        seen.append(draw())
        return x * x

    output = recompute(block, bench.tensor(WEIGHT, requires_grad=True), **options)
    seen.append(draw())
    output.sum().backward()
    return [*seen, draw()]


def _repeats(draws):
    """Return, for each draw, the position at which its value first occurs."""
    return [draws.index(value) for value in draws]


@contract(on=["fp16-O1"])
def test_unpreserved_draws(bench):
    """With preserve_rng_state=False, the second pass draws new random numbers."""
    for reentrant in (True, False):
        options = {"use_reentrant": reentrant, "preserve_rng_state": False}
        seen = _repeats(_draws(bench, lambda: paddle.rand([]).item(), **options))
        yield f"{options} draws new numbers", seen, [0, 1, 2, 3]


@contract(on=["fp16-O1"])
def test_recomputed_own_state(bench):
    """A state that the user registers is restored for the second pass, and put back after it."""
    from paddle.distributed.fleet.recompute import custom_state_manager as manager

    generator = random.Random(0)
    with mock.patch.dict(vars(manager)):
        manager.set_custom_get_state_func(generator.getstate)
        manager.set_custom_set_state_func(generator.setstate)
        for reentrant in (True, False):
            seen = _repeats(_draws(bench, generator.random, use_reentrant=reentrant))
            yield f"use_reentrant={reentrant} restores the user's state", seen, [0, 1, 0, 3]


@contract(on=["single"])
def test_recomputed_lists(bench):
    """Without a random state too, the second pass has the first one's lists, or no casts."""
    full, half = paddle.ones([1, 1]), bench.case.dtype
    lists = {"custom_black_list": ["matmul", "matmul_v2"], "custom_white_list": ["relu"]}
    for options, wanted in ((lists, ["fp32", half]), ({"enable": False}, ["fp32", "fp32"])):
        for reentrant in (True, False):
            seen = []

            def block(x, seen=seen):
                seen.append([dtype_name(full @ full), dtype_name(nn.functional.relu(full))])
                return x * x

            kind = {"use_reentrant": reentrant, "preserve_rng_state": False}
            with paddle.amp.auto_cast(dtype=bench.half, **options):
                output = recompute(block, bench.tensor(WEIGHT, requires_grad=True), **kind)
            output.sum().backward()
            yield f"{kind} runs both passes with {list(options)}", seen, [wanted] * 2


@contract(on=["fp16-O1"])
def test_recomputed_arguments(bench):
    """Parameters, variadic arguments and tuples without gradients pass through recompute."""

    def block(x, weights, constants, sizes, *more, **named):
        return x * weights[0] * constants[0] * sizes[0] + sum(more) * sum(named.values())

    for reentrant in (True, False):
        x, extra = (bench.tensor(WEIGHT, requires_grad=True) for _ in range(2))
        weight, constants = bench.parameter(), (bench.tensor(GRADIENT),)
        if reentrant:  # it passes variadic keywords on by position
            output = recompute(lambda *a: block(*a, gain=3), x, (weight,), constants, (2,), extra)
        else:
            output = recompute(
                block, x, (weight,), constants, (2,), extra, gain=3, use_reentrant=False
            )
        output.sum().backward()
        wanted = [2 * WEIGHT * GRADIENT, 2 * WEIGHT * GRADIENT, [3] * 4]
        claim = f"use_reentrant={reentrant} gives each argument its gradient"
        yield claim, [x.grad, weight.grad, extra.grad], wanted
    weight = bench.parameter()
    recompute(lambda weight: weight * weight, weight).sum().backward()
    yield "a parameter that is an argument gets its gradient", weight.grad, 2 * WEIGHT


@contract(on=["fp16-O1"])
def test_refused_blocks(bench):
    """recompute refuses arguments whose gradients it would lose, and warns if none needs one."""
    x, constant = bench.tensor(WEIGHT, requires_grad=True), bench.tensor(WEIGHT)

    def trained(block, *arguments, **keywords):
        recompute(block, *arguments, **keywords).sum().backward()

    misuses = {
        "a tuple with and without gradients": (lambda pair: pair[0] * pair[1], (x, constant)),
        "a tuple of a tensor and a number": (lambda pair: pair[0] * pair[1], (x, 2.0)),
        "a keyword-only argument": (lambda x, *, gain=2.0: x * gain, x),
        "a block whose output has no gradient": (lambda x: x.detach() * 2, x),
    }
    for description, arguments in misuses.items():
        yield f"{description} is refused", refusal(trained, *arguments), "refused"
    for name, given in (("an input", x), ("no input", constant)):
        seen = [
            warns(recompute, lambda x: x * 2, given),
            warns(recompute, lambda x: x * 2, x=given),
            warns(recompute, lambda pair: pair[0] * 2, (given,)),
        ]
        yield (
            f"recompute warns only if it should: {name} needs a gradient",
            seen,
            [given is constant] * 3,
        )


@contract(on=["fp16-O1"])
def test_recomputed_segments(bench):
    """recompute_sequential runs all its segments twice but the last, and obeys its options."""

    def link(draws, x):
        draws.append(paddle.rand([]).item())
        return (1.5 * (x[0] if isinstance(x, tuple) else x),)

    situations = [
        ({}, [1] * 7, [1] * 7),
        ({"segments": 2}, [2] * 3 + [1] * 4, [1] * 7),
        ({"segments": 3, "preserve_rng_state": False}, [2] * 4 + [1] * 3, [2] * 4 + [1] * 3),
    ]
    for options, passes, distinct in situations:
        draws, x = [[] for _ in range(7)], bench.tensor(WEIGHT, requires_grad=True)
        (y,) = recompute_sequential(options, [functools.partial(link, own) for own in draws], x)
        y.sum().backward()
        seen = [list(map(len, draws)), [len(set(own)) for own in draws], x.grad]
        yield f"recompute_sequential obeys {options}", seen, [passes, distinct, [1.5**7] * 4]


@contract(on=["fp16-O1"])
def test_recomputed_twice(bench):
    """Without reentry, a block adds to existing gradients, and may leave out an op's inputs."""

    def gradients(call):
        weight, x = bench.parameter(), bench.tensor([GRADIENT], requires_grad=True)

        def block(x):
            paddle.tanh(x)  # its saved tensor is freed before the backward pass
            return nn.functional.layer_norm(paddle.tanh(x * weight), 4) * weight

        for _ in range(2):
            call(block, x).sum().backward()
        return [weight.grad, x.grad]

    seen = gradients(functools.partial(recompute, use_reentrant=False))
    yield "two passes add up their gradients", seen, gradients(lambda block, x: block(x))
