"""An optimizer's state, its less common arguments, and the arguments that it refuses."""

import functools
from unittest import mock

import numpy as np
import paddle
from adamw_formula import GRADIENTS, adamw
from helpers import refusal, refusals, warns, whole
from paddle.optimizer import SGD, Adam, AdamW, Momentum, lr

from ampcheck.contracts.bench import GRADIENT, WEIGHT, contract
from ampcheck.paddle_internals.tensors import local_part
from ampcheck.record.recorder import dtype_name


def _train(bench, optimizer, weights, gradients=GRADIENTS):
    for gradient in gradients:
        bench.step(optimizer, weights, [gradient] * len(weights))


def _gradient(weight):
    """Return None for a released gradient. On a mesh, that is a tensor without memory."""
    return None if local_part(weight.grad) is None else weight.grad


@contract(on=["fp16-O1"])
def test_refused_optimizers(bench):
    """Optimizers refuse arguments that they cannot train with, and accept the limits of a range."""
    weight = bench.parameter()
    shared = {
        "a bare tensor": {"parameters": weight},
        "a bare dict": {"parameters": {"params": [weight]}},
        "no parameters": {"parameters": None},
        "a set, which has no order": {"parameters": [{"params": {weight}}]},
        "a parameter in two groups": {"parameters": [{"params": [weight]}] * 2},
        "a rate that is text": {"learning_rate": "0.1"},
        "a clip that is a number": {"grad_clip": 1.0},
    }
    for kind in (SGD, AdamW):
        for description, options in shared.items():
            seen = refusal(kind, **{"parameters": [weight], **options})
            yield f"{kind.__name__} refuses {description}", seen, "refused"
    accepted = {"beta1": [0.0], "beta2": [0.0], "epsilon": [0.0], "weight_decay": [1]}
    refused = {"beta1": [-0.5, 1.0], "beta2": [-0.5, 1.0], "epsilon": [-0.5], "weight_decay": ["1"]}
    for outcome, table in (("accepted", accepted), ("refused", refused)):
        for name, values in table.items():
            seen = [refusal(AdamW, parameters=[weight], **{name: value}) for value in values]
            yield f"AdamW's {name} of {values} is {outcome}", seen, [outcome] * len(values)
    plain, scheduled = SGD(0.5, [weight]), SGD(lr.StepDecay(0.5, 1), [weight])
    yield from refusals(
        {
            "set_lr of text": lambda: plain.set_lr("0.1"),
            "set_lr beside a scheduler": lambda: scheduled.set_lr(0.1),
            "set_lr_scheduler of a number": lambda: plain.set_lr_scheduler(0.1),
            "a state without its scheduler's": lambda: scheduled.set_state_dict({}),
        }
    )


@contract(on=["fp16-O1", "tp2"])
def test_parameter_forms(bench):
    """Parameters may be an iterator, or groups of a bare parameter or of an iterator."""
    forms = {
        "an iterator": iter,
        "one group of an iterator": lambda weights: [{"params": iter(weights)}],
        "one group of a bare parameter": lambda weights: [{"params": weights[0]}],
    }
    for kind, wanted in ((AdamW, adamw(0.25)), (SGD, WEIGHT - sum(GRADIENTS) / 4)):
        for description, form in forms.items():
            weights = [bench.parameter()]
            if "group" in description:  # Paddle reads the first group's dtype by its index.
                parameters = [{"params": [bench.parameter()]}, *form(weights)]
            else:
                parameters = form(weights)
            _train(bench, bench.optimizer(kind(0.25, parameters=parameters)), weights)
            yield f"{kind.__name__} trains {description}", weights, [wanted]


@contract(on=["fp16-O1", "tp2"])
def test_rare_arguments(bench):
    """A name, lazy_mode and tensor betas change nothing, and an integer decay counts."""
    betas = {"beta1": paddle.to_tensor([0.9]), "beta2": paddle.to_tensor([0.999])}
    for options in ({"name": "own"}, {"lazy_mode": True}, betas):
        weight = bench.parameter()
        _train(bench, bench.optimizer(AdamW(0.25, parameters=[weight], **options)), [weight])
        yield f"AdamW trains as usual with {' and '.join(options)}", weight, adamw(0.25)
    weight = bench.parameter()
    bench.step(bench.optimizer(SGD(0.25, [weight], weight_decay=2)), [weight])
    yield "SGD obeys an integer decay", weight, WEIGHT / 2 - GRADIENT / 4


@contract(on=["fp16-O1"])
def test_tensor_betas(bench):
    """Betas that are tensors act as the same numbers do."""
    weight, betas = bench.parameter(), [paddle.to_tensor([beta]) for beta in (0.5, 0.75)]
    _train(bench, AdamW(0.25, *betas, parameters=[weight]), [weight])
    yield "tensor betas act as numbers do", weight, adamw(0.25, 0.5, 0.75)


@contract(on=["fp16-O1", "tp2"])
def test_layer_rates(bench):
    """lr_ratio scales each parameter's rate.

    The gradients are zero, because the CPU's kernel applies the ratio to the decay alone.
    """
    weights = [bench.parameter(), bench.parameter()]
    ratios = {weights[0].name: 0.5, weights[1].name: 2.0}
    # The constructor asks for a GPU build.
    with mock.patch.object(paddle.base.core, "is_compiled_with_cuda", return_value=True):
        optimizer = AdamW(0.25, parameters=weights, lr_ratio=lambda weight: ratios[weight.name])
    bench.step(bench.optimizer(optimizer), weights, [0 * GRADIENT] * 2)
    yield "lr_ratio scales each parameter's rate", weights, [0.99875 * WEIGHT, 0.995 * WEIGHT]


@contract(on=["single"])
def test_half_moments(bench):
    """A half parameter has fp32 moments, and a warning if it has no master weight."""
    for kind in (AdamW, SGD):
        for dtype, has_master in (("float32", False), (bench.half, False), (bench.half, True)):
            weight = bench.parameter(dtype)
            optimizer = kind(0.25, parameters=[weight], multi_precision=has_master)
            subject = f"{kind.__name__} of {dtype} with multi_precision={has_master}"
            warned = warns(bench.step, optimizer, [weight])
            yield f"{subject} warns if it should", warned, dtype != "float32" and not has_master
    for options in ({}, {"multi_precision": True, "use_lowprecision_moment": True}):
        weight = bench.parameter(bench.half)
        optimizer = AdamW(0.25, parameters=[weight], amsgrad=True, **options)
        bench.step(optimizer, [weight])
        state = optimizer.state_dict()
        dtypes = [dtype_name(state[name]) for name in optimizer.get_opti_var_name_list()]
        yield f"with {options}, AdamW keeps five tensors in fp32", dtypes, ["fp32"] * 5


@contract(on=["fp16-O1", "tp2"])
def test_cleared_gradients(bench):
    """zero_grad releases gradients or zeroes them, and clear_gradients is clear_grad."""
    for kind in (SGD, AdamW):
        weight = bench.parameter()
        optimizer = kind(0.25, parameters=[weight])
        ways = {
            "clear_gradients()": (optimizer.clear_gradients, 0 * WEIGHT),
            "clear_grad(False)": (functools.partial(optimizer.clear_grad, False), None),
        }
        if hasattr(optimizer, "zero_grad"):
            ways["zero_grad()"] = optimizer.zero_grad, None
            ways["zero_grad(False)"] = functools.partial(optimizer.zero_grad, False), 0 * WEIGHT
        for way, (clear, wanted) in ways.items():
            bench.loss([weight]).backward()
            clear()
            yield f"{kind.__name__} obeys {way}", _gradient(weight), wanted


@contract(on=["fp16-O1"])
def test_minimized_subset(bench):
    """minimize steps only the `parameters` that it is given, and returns their gradients."""
    weights = [bench.parameter() for _ in range(3)]
    (loss := bench.loss(weights[:2])).backward()
    _, pairs = SGD(0.25, weights).minimize(loss, parameters=weights[1:])
    yield "minimize steps its parameters", weights, [WEIGHT, WEIGHT - GRADIENT / 4, WEIGHT]
    yield "minimize returns their gradients", [gradient for _, gradient in pairs], [GRADIENT]


@contract(on=["bf16-O2"])
def test_resumed_optimizer(bench):
    """A new optimizer that loads a state continues its moments, master weights and schedule."""

    def start():
        weight, scheduler = bench.parameter(bench.half), lr.ExponentialDecay(0.25, 0.5)
        return weight, scheduler, AdamW(scheduler, parameters=[weight], multi_precision=True)

    with paddle.utils.unique_name.guard():  # as in a new process, where the names repeat
        weight, scheduler, optimizer = start()
        _train(bench, optimizer, [weight], GRADIENTS[:1])
        scheduler.step()
    state = optimizer.state_dict()
    keys, tensors = sorted(state), sorted(optimizer.get_opti_var_name_list())
    with paddle.utils.unique_name.guard():
        weight, scheduler, optimizer = start()
        optimizer.set_state_dict(state)
        yield "loading leaves the given state alone", sorted(state), keys
        yield "a loaded state can be saved before a step", sorted(optimizer.state_dict()), keys
        _train(bench, optimizer, [weight], GRADIENTS[1:])
    yield "a new optimizer has the same state", sorted(optimizer.get_opti_var_name_list()), tensors
    masters = list(optimizer.state_dict()["master_weights"].values())
    yield "a new optimizer continues the loaded one", masters, [adamw([0.25, 0.125, 0.125])]


@contract(on=["fp16-O1"])
def test_multi_tensor_groups(bench):
    """use_multi_tensor gives each group its own settings, and leaves frozen parameters."""
    first, second, third = GRADIENTS
    wanted = {
        Adam: [adamw(0.25, weight_decay=0), adamw(0.25, 0.5, weight_decay=0)],
        Momentum: [
            WEIGHT - (first * (1 + m + m * m) + second * (1 + m) + third) / 4 for m in (0.9, 0.5)
        ],
    }
    for kind, own in ((Adam, {"beta1": 0.5}), (Momentum, {"momentum": 0.5})):
        for has_groups in (True, False):
            weights = [bench.parameter(), bench.parameter(), bench.parameter(trainable=False)]
            groups = [{"params": weights[:1]}, {"params": weights[1:], **own}]
            optimizer = kind(
                0.25, parameters=groups if has_groups else weights, use_multi_tensor=True
            )
            _train(bench, optimizer, weights)
            right = [wanted[kind][0], wanted[kind][has_groups], WEIGHT]
            yield f"{kind.__name__} with use_multi_tensor, groups={has_groups}", weights, right


@contract(on=["bf16-O2"], since="3.3.0")
def test_fused_state(bench):
    """use_fusion_storage keeps AdamW's state in one buffer, and rebuilds it only for new state."""
    from paddle.optimizer import fusion_utils

    weights = [bench.parameter(bench.half), bench.parameter()]
    optimizer = AdamW(0.25, parameters=weights, multi_precision=True)
    optimizer.use_fusion_storage()
    versions = [optimizer.fused_buffer_version]
    # Paddle asks for the device only to align the buffer, and knows no alignment for a CPU.
    with mock.patch.object(fusion_utils, "get_current_device_type", return_value="gpu"):
        for step, gradient in enumerate(GRADIENTS):
            _train(bench, optimizer, weights[: 1 + (step == 2)], [gradient])
            versions.append(optimizer.fused_buffer_version)
    yield "the buffer is rebuilt only for new state", versions, [0, 1, 1, 2]
    ((name, master),) = optimizer.state_dict()["master_weights"].items()
    start = optimizer.fused_states_master_weights_meta[name]["start"]
    seen = [master, whole(optimizer.fused_states_buffer)[start : start + 4]]
    yield "the buffer holds the trained master weight", seen, [adamw(0.25)] * 2
    yield "the buffer lists four kinds of state", len(optimizer.fused_states_accumulators_meta), 4


@contract(on=["dp2"])
def test_early_state(bench):
    """A sharded optimizer has a state before its first step, and asking keeps the gradients."""
    for has_groups in (False, True):
        for is_pending in (False, True):
            frozen, weight = bench.parameter(trainable=False), bench.parameter()
            parameters = [{"params": [frozen, weight]}] if has_groups else [frozen, weight]
            # Without a decay, the step that Paddle takes to make the state moves nothing.
            optimizer = bench.optimizer(AdamW(0.25, parameters=parameters, weight_decay=0.0))
            if is_pending:
                bench.loss([weight]).backward()
            moments = [v for name, v in optimizer.state_dict().items() if "moment" in name]
            subject = f"with groups={has_groups} and a gradient={is_pending}, state_dict"
            wanted = [WEIGHT, GRADIENT if is_pending else None]
            yield (
                f"{subject} leaves the weight and its gradient",
                [weight, _gradient(weight)],
                wanted,
            )
            if not is_pending:
                yield f"{subject} has the trainable one's moments", moments, np.zeros((2, 4))


@contract(on=["fp16-O1"])
def test_look_ahead(bench):
    """LookAhead moves its slow weights a share of the way, every k steps."""
    weight = bench.parameter()
    optimizer = paddle.incubate.LookAhead(SGD(0.25, [weight]), alpha=0.5, k=2, name="slow")
    _train(bench, optimizer, [weight], [0 * GRADIENT, GRADIENT, GRADIENT, GRADIENT])
    yield "LookAhead follows its slow weights", weight, WEIGHT - 0.375 * GRADIENT


@contract(on=["dp2"], since="3.3.0")
def test_early_main_gradients(bench):
    """state_dict makes the state of parameters that have a main_grad, unless one is pending."""
    for pending in (None, GRADIENT):
        weight = bench.parameter()
        weight.main_grad = None if pending is None else bench.tensor(pending)
        optimizer = bench.optimizer(AdamW(0.25, parameters=[weight], weight_decay=0.0))
        moments = [v for name, v in optimizer.state_dict().items() if "moment" in name]
        if pending is None:
            yield "the moments start at zero", [weight, moments], [WEIGHT, np.zeros((2, 4))]
        else:
            yield "a pending main_grad is kept", [weight, weight.main_grad], [WEIGHT, GRADIENT]


@contract(on=["fp16-O1"])
def test_double_rates(bench):
    """A float64 parameter is trained with a float64 rate."""
    for kind, wanted in ((SGD, WEIGHT - 0.1 * GRADIENT), (AdamW, (1 - 0.1 * 0.5) * WEIGHT)):
        for has_groups in (False, True):
            weight = bench.parameter("float64")
            parameters = [{"params": [weight]}] if has_groups else [weight]
            optimizer = kind(0.1, parameters=parameters, weight_decay=0.5 * (kind is AdamW))
            bench.step(optimizer, [weight], [GRADIENT * (kind is SGD)])
            is_exact = np.allclose(whole(weight), wanted, rtol=1e-12, atol=0)
            yield f"{kind.__name__} keeps the rate's digits, groups={has_groups}", is_exact, True
