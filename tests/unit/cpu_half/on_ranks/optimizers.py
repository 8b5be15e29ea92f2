import numpy as np
import paddle
from paddle import optimizer as optimizers
from probing import HALVES, Probes, array, dtype_of, normal, tensor

probes = Probes()
SIZE, STEPS, RATE = 40, 4, 1e-2
OPTIMIZERS = {
    "AdamW": lambda p: optimizers.AdamW(RATE, parameters=p, weight_decay=0.1),
    "Adam": lambda p: optimizers.Adam(RATE, parameters=p),
    "SGD": lambda p: optimizers.SGD(RATE, p),
    "Momentum": lambda p: optimizers.Momentum(RATE, 0.9, p),
    "Adadelta": lambda p: optimizers.Adadelta(1.0, parameters=p),
    "Adagrad": lambda p: optimizers.Adagrad(RATE, parameters=p),
    "Adamax": lambda p: optimizers.Adamax(RATE, parameters=p),
    "ASGD": lambda p: optimizers.ASGD(RATE, 2, p),
    "Lamb": lambda p: optimizers.Lamb(RATE, parameters=p),
    "NAdam": lambda p: optimizers.NAdam(RATE, parameters=p),
    "RAdam": lambda p: optimizers.RAdam(RATE, parameters=p),
    "RMSProp": lambda p: optimizers.RMSProp(RATE, parameters=p),
    "Rprop": lambda p: optimizers.Rprop(RATE, parameters=p),
    "MergedAdam": lambda p: optimizers.Adam(RATE, parameters=p, use_multi_tensor=True),
    "MergedMomentum": lambda p: optimizers.Momentum(RATE, 0.9, p, use_multi_tensor=True),
}


def train(name, dtype, start, gradients):
    weight = paddle.base.framework.EagerParamBase.from_tensor(tensor(start, dtype))
    optimizer = OPTIMIZERS[name]([weight])
    optimizer._multi_precision = True  # as amp.decorate does
    for gradient in gradients:
        (weight * tensor(gradient, dtype)).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    return weight, optimizer._master_weights.get(weight.name)


@probes.add(OPTIMIZERS, HALVES)
def steps(name, half):
    start, *gradients = (array(tensor(normal(SIZE, seed), half)) for seed in range(1 + STEPS))
    weight, master = train(name, half, start, gradients)
    return {
        "start": start,
        "gradients": gradients,
        "dtype": dtype_of(weight),
        "weight": array(weight),
        "master": array(master),
        "fp32": array(train(name, "float32", start, gradients)[0]),
    }


@probes.add()
def lr_ratio():
    weight = paddle.base.framework.EagerParamBase.from_tensor(paddle.ones([1]))
    weight.sum().backward()
    optimizers.AdamW(0.5, parameters=[weight], weight_decay=0.5, lr_ratio=lambda _: 0.25).step()
    return float(weight)


@probes.add(OPTIMIZERS, HALVES)
def fp32_gradient(name, half):
    weight = paddle.base.framework.EagerParamBase.from_tensor(tensor(normal(SIZE), half))
    optimizer = OPTIMIZERS[name]([weight])
    optimizer._multi_precision = True
    before = array(weight)
    optimizer._apply_optimize(None, None, [(weight, paddle.ones([SIZE]))])
    return array(optimizer._master_weights[weight.name]) - before


@probes.add(["float16", "float32"])
def momentum_without_master(dtype):
    weight = paddle.base.framework.EagerParamBase.from_tensor(tensor(np.ones(SIZE), dtype))
    optimizer = optimizers.Momentum(0.25, 0.5, [weight], weight_decay=0.5, rescale_grad=0.5)
    for _ in range(2):
        (weight * 3).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    (velocity,) = optimizer.state_dict().values()
    return array(weight), array(velocity), dtype_of(velocity)


@probes.add()
def version():
    return paddle.version.full_version


def call_adam(weight, gradient, master, skip, *state):
    rate, moment1, moment2, power1, power2 = state
    return paddle._C_ops.adam_(
        *(weight, gradient, rate, moment1, moment2, None, power1, power2, master, skip),
        *(0.9, 0.999, 1e-8, False, 1000, True, False, False),
    )


def adam_inputs(half, skip):
    """The master weight is far from the parameter, so it shows which one the step starts from."""
    state = [paddle.full([1], RATE), *(paddle.zeros([SIZE]) for _ in range(2))]
    state += [paddle.full([1], beta) for beta in (0.9, 0.999)]
    weight, gradient = paddle.full([SIZE], 1, half), paddle.full([SIZE], 1, half)
    return weight, gradient, paddle.full([SIZE], 5.0), paddle.full([1], skip, "bool"), *state


@probes.add(HALVES, [False, True])
def skipping(half, skip):
    weight, gradient, master, *rest = adam_inputs(half, skip)
    call_adam(weight, gradient, master, *rest)
    return array(weight), array(master), array(rest[2])


@probes.add(HALVES, [False, True])
def skipping_static(half, skip):
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
        weight, gradient, master, *rest = adam_inputs(half, skip)
        call_adam(weight, gradient, master, *rest)
        fetches = [each.astype("float32") * 1.0 for each in (weight, master, rest[2])]
        return paddle.static.Executor().run(fetch_list=fetches)


UNSCALED = {
    "finite": ([normal(20) * 100, normal(3)], 3.0),
    "overflow_in_first": ([[1.0, np.inf], normal(20)], 1024.0),
    "nan_in_last": ([normal(20), [np.nan]], 1024.0),
    "overflow_by_unscaling": ([[60000.0]], 0.5),
}


@probes.add(UNSCALED, [*HALVES, "float32"])
def unscale(case, dtype):
    values, scale = UNSCALED[case]
    gradients = [tensor(each, dtype) for each in values]
    before, found = [*map(array, gradients)], paddle.to_tensor([True])
    paddle._legacy_C_ops.check_finite_and_unscale(
        gradients, paddle.full([1], scale), gradients, found
    )
    return before, scale, [*map(array, gradients)], bool(found)


@probes.add(HALVES, [False, True])
def update_scale(half, found):
    gradient, scale = tensor([1, 2], half), paddle.full([1], 8.0)
    counters = (paddle.zeros([1], "int32") for _ in range(2))
    paddle._C_ops.update_loss_scaling_(
        [gradient], paddle.to_tensor([found]), scale, *counters, 1, 1, 2.0, 0.5, False
    )
    return array(gradient).tolist(), float(scale)


@probes.add([False, True])
def sparse_adam(is_lazy):
    """Row 0 is used at both steps, row 1 twice at the first, and row 2 never."""
    table = paddle.nn.Embedding(3, 2, sparse=True)
    optimizer = optimizers.Adam(RATE, parameters=table.parameters(), lazy_mode=is_lazy)
    start = array(table.weight)
    for rows in ([0, 1, 1], [0]):
        table(paddle.to_tensor(rows)).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    return start, array(table.weight)
