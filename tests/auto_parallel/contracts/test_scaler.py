"""GradScaler's other settings and ways of use."""

import numpy as np
import paddle
from helpers import refusal, warns

from ampcheck.contracts.bench import GRADIENT, WEIGHT, contract, to_numpy

_RATE = 0.125
_SETTINGS = {
    "init_loss_scaling": 64.0,
    "incr_ratio": 4.0,
    "decr_ratio": 0.125,
    "incr_every_n_steps": 3,
    "decr_every_n_nan_or_inf": 2,
}
_OVERFLOWS = [False] * 4 + [True] * 6 + [False] * 3
_SCALES = [64, 64, 256, 256, 256, 32, 32, 4, 4, 0.5, 0.5, 0.5, 2]
"""The scale after each of those steps. It falls three times in a row, to below 1."""
_POISONED = GRADIENT * [1, 1, np.inf, 1]


def _sgd(bench, parameters):
    return bench.optimizer(paddle.optimizer.SGD(_RATE, parameters))


def _train(bench, scaler, overflows, minimize=False):
    """Return the scale after each step, as scale() applies it, and the last weights."""
    weight = bench.parameter()
    optimizer, scales = _sgd(bench, [weight]), []
    for is_bad in overflows:
        loss = scaler.scale(bench.loss([weight], [_POISONED if is_bad else GRADIENT]))
        loss.backward()
        if minimize:
            scaler.minimize(optimizer, loss)
        else:
            scaler.step(optimizer)
            scaler.update()
        optimizer.clear_grad()
        scales.append(to_numpy(scaler.scale(bench.tensor(1.0))).item())
    return scales, weight


def _after(overflows):
    return WEIGHT - _RATE * GRADIENT * overflows.count(False)


@contract
def test_schedule(bench):
    """The scale grows and backs off on schedule, and only finite steps are applied."""
    for way, minimize in (("step", False), ("minimize", True)):
        scales, weight = _train(bench, bench.scaler(**_SETTINGS), _OVERFLOWS, minimize)
        yield f"through {way}, the scale keeps its schedule in a run of overflows", scales, _SCALES
        yield f"through {way}, just the finite steps are applied", weight, _after(_OVERFLOWS)


@contract
def test_fixed_scale(bench):
    """A fixed scale stays, and still unscales. A disabled scaler only steps."""
    overflows = [True, True, False, False, False]
    for way, minimize in (("step", False), ("minimize", True)):
        scaler = bench.scaler(**_SETTINGS, use_dynamic_loss_scaling=False)
        scales, weight = _train(bench, scaler, overflows, minimize)
        yield f"through {way}, a fixed scale stays", scales, [64] * 5
        yield f"through {way}, a fixed scale unscales and skips", weight, _after(overflows)
        scales, weight = _train(bench, bench.scaler(enable=False), [False], minimize)
        yield (
            f"through {way}, a disabled scaler only steps",
            [scales, weight],
            [[1], _after([False])],
        )


@contract
def test_setters(bench):
    """The setters act as the arguments do, and the getters give what was set."""
    scaler = bench.scaler()
    for name, value in _SETTINGS.items():
        getattr(scaler, f"set_{name}")(value)
    read = [getattr(scaler, f"get_{name}")() for name in _SETTINGS]
    yield "the getters give what was set", read, list(_SETTINGS.values())
    yield (
        "the setters act as the arguments do",
        _train(bench, scaler, _OVERFLOWS[:6])[0],
        _SCALES[:6],
    )


@contract
def test_restored(bench):
    """A scaler that loads a state goes on as the saved one would have.

    It is saved once while it counts good steps, and once while it counts bad ones.
    """
    for cut in (2, 5):
        saved, fresh = bench.scaler(**_SETTINGS), bench.scaler(use_dynamic_loss_scaling=False)
        _train(bench, saved, _OVERFLOWS[:cut])
        fresh.load_state_dict(saved.state_dict())
        scales, _ = _train(bench, fresh, _OVERFLOWS[cut:6])
        yield "a scaler with other settings goes on as the loaded one", scales, _SCALES[cut:6]


@contract
def test_every_gradient_counts(bench):
    """An overflow in any one parameter skips them all."""
    for form in ("list", "groups"):
        weights = [bench.parameter(dtype) for dtype in ("float16", "float32") * 2]
        listed = [weights[0], bench.parameter(), *weights[1:]]  # One gets no gradient.
        groups = [{"params": listed[:3]}, {"params": listed[3:]}]
        sgd = paddle.optimizer.SGD(_RATE, groups if form == "groups" else listed, None, None, True)
        optimizer = bench.optimizer(sgd)
        scaler = bench.scaler(init_loss_scaling=8.0, decr_every_n_nan_or_inf=100)
        for bad in (*weights, None):
            gradients = [_POISONED if weight is bad else GRADIENT for weight in weights]
            scaler.scale(bench.loss(weights, gradients)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
        claim = f"an overflow in any one parameter of an optimizer's {form} skips them all"
        yield claim, weights, [_after([False])] * 4


@contract
def test_two_optimizers(bench):
    """Each of two optimizers is unscaled once."""
    weights, scaler = [bench.parameter(), bench.parameter()], bench.scaler(**_SETTINGS)
    optimizers = [_sgd(bench, [weight]) for weight in weights]
    scaler.scale(bench.loss(weights)).backward()
    if bench.mesh is None:  # On several ranks it raises, which the `unscale` cases show.
        scaler.unscale_(optimizers[0])
        gradients = [weight.grad for weight in weights]
        yield "unscale_ unscales one optimizer", gradients, [GRADIENT, 64 * GRADIENT]
    for optimizer in optimizers:
        scaler.step(optimizer)
    yield "each of two optimizers is unscaled once", weights, [_after([False])] * 2


@contract
def test_half_loss(bench):
    """An fp16 loss is scaled in fp32."""
    loss = bench.tensor([3.0]).astype("float16")
    scaled = bench.scaler(init_loss_scaling=2.0**16).scale(loss)
    yield "an fp16 loss is scaled in fp32", scaled, [3 * 2.0**16]


@contract(on=["fp16-O1"])
def test_interrupted_counts(bench):
    """Only unbroken runs of good or of bad steps move the scale."""
    overflows = [True, False, True, False, False, True, False, False, False, False, False, False]
    scales, _ = _train(bench, bench.scaler(**_SETTINGS), overflows)
    yield "a step of the other kind restarts the count", scales, [64] * 8 + [256] * 3 + [1024]


class _OwnOptimizer:
    """A user's optimizer, which has only the list of parameters that the scaler reads."""

    def __init__(self, weight):
        self._parameter_list = [weight]

    def step(self, rate=_RATE):
        (weight,) = self._parameter_list
        weight.set_value(weight - rate * weight.grad)

    def minimize(self, loss, *, rate):
        return self.step(rate), None


@contract(on=["fp16-O1"])
def test_own_optimizer(bench):
    """The scaler itself skips the steps of an optimizer that is not Paddle's."""
    for way in ("step", "minimize"):
        weight, scaler, scales = bench.parameter(), bench.scaler(**_SETTINGS), []
        optimizer = _OwnOptimizer(weight)
        for is_bad in _OVERFLOWS:
            (
                loss := scaler.scale(bench.loss([weight], [_POISONED if is_bad else GRADIENT]))
            ).backward()
            if way == "step":
                scaler.step(optimizer)
                scaler.update()
            else:
                scaler.minimize(optimizer, loss, rate=_RATE)
            weight.clear_gradient(False)
            scales.append(scaler.scale(bench.tensor(1.0)).item())
        claim = f"through {way}, a user's optimizer is skipped on an overflow"
        yield claim, [scales, weight], [_SCALES, _after(_OVERFLOWS)]


@contract(on=["bf16"])
def test_scaled_bfloat16(bench):
    """A fixed scale is removed from bf16 gradients, and their overflow skips the step."""
    for form in ("list", "groups"):
        weights = [bench.parameter(dtype) for dtype in ("bfloat16", "float32")]
        optimizer = _sgd(bench, [{"params": weights}] if form == "groups" else weights)
        scaler = bench.scaler(init_loss_scaling=8.0, use_dynamic_loss_scaling=False)
        for gradients in ([_POISONED, GRADIENT], [GRADIENT, GRADIENT]):
            scaler.scale(bench.loss(weights, gradients)).backward()
            scaler.step(optimizer)  # a fixed scale needs no update
            optimizer.clear_grad()
        yield f"bf16 gradients of a {form} are unscaled and checked", weights, [_after([False])] * 2


@contract(on=["fp16-O1"])
def test_scaler_reports(bench):
    """A scaler that is off, or that bf16 turns off, reports a fixed scale of 1 and has no state."""

    def report(scaler):
        modes = [scaler.is_enable(), scaler.is_use_dynamic_loss_scaling()]
        return [*modes, scaler.get_init_loss_scaling(), len(scaler.state_dict())]

    yield "a disabled scaler says so", report(bench.scaler(enable=False)), [False, False, 1, 0]
    scaler = bench.scaler()
    yield "scaling an fp16 run gives no warning", warns(scaler.scale, bench.tensor(1.0)), False
    yield "scaling a plain number is refused", refusal(scaler.scale, 1.0), "refused"
    with paddle.amp.auto_cast(dtype="bfloat16"):
        yield "scaling a bf16 run gives a warning", warns(scaler.scale, bench.tensor(1.0)), True
    yield "a scaler that bf16 has turned off says so", report(scaler), [False, False, 1, 0]


@contract(on=["fp16-O1"])
def test_unscaled_once(bench):
    """After unscale_, a second one is refused, and minimize does not unscale again."""
    weight, scaler = bench.parameter(), bench.scaler(**_SETTINGS)
    optimizer = _sgd(bench, [weight])
    (loss := scaler.scale(bench.loss([weight]))).backward()
    scaler.unscale_(optimizer)
    yield "a second unscale_ is refused", refusal(scaler.unscale_, optimizer), "refused"
    scaler.minimize(optimizer, loss)
    yield "minimize after unscale_ takes one plain step", weight, _after([False])
