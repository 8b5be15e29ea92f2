"""paddle.amp's queries, its refusals, and the less common ways to cast, step and clip."""

import numpy as np
import paddle
from helpers import (
    ROUNDING,
    filled,
    mesh_of,
    near,
    numbers,
    refusal,
    split,
    whole,
)
from paddle import nn, optimizer

from ampcheck.contracts.bench import GRADIENT, WEIGHT, contract, to_numpy
from ampcheck.contracts.rank import contained
from ampcheck.record.halves import rounded
from ampcheck.record.recorder import dtype_name


@contract(since="3.3.0")
def test_amp_queries(bench):
    """The queries follow every form of auto_cast."""
    amp, full = paddle.amp, bench.tensor([[1.0]])

    def state():
        dtypes = {
            amp.get_autocast_dtype(),
            amp.get_autocast_cpu_dtype(),
            amp.get_autocast_gpu_dtype(),
        }
        return [amp.is_autocast_enabled(), sorted(dtypes), dtype_name(paddle.matmul(full, full))]

    inside, outside = [True, [bench.half], bench.case.dtype], [False, ["float16"], "fp32"]
    forms = {
        "a dtype object": amp.auto_cast(dtype=getattr(paddle, bench.half)),
        "autocast": amp.autocast("cuda", bench.half),
    }
    for name, form in forms.items():
        with form:
            seen = [state()]
            with amp.autocast("cuda", bench.half, enabled=False):
                seen.append(state())
            seen.append(state())
        yield f"the queries follow {name}", [*seen, state()], [inside, outside] * 2
    decorated = amp.auto_cast(dtype=bench.half)(state)
    yield (
        "auto_cast decorates a function",
        [decorated(), decorated(), state()],
        [inside, inside, outside],
    )
    is_supported = (
        amp.is_float16_supported if bench.case.dtype == "fp16" else amp.is_bfloat16_supported
    )
    yield (
        "the dtype that trains is supported",
        [is_supported(), is_supported(paddle.get_device())],
        [True] * 2,
    )
    scaler = bench.scaler(use_dynamic_loss_scaling=False)
    yield (
        "a scaler reports its modes",
        [scaler.is_enable(), scaler.is_use_dynamic_loss_scaling()],
        [True, False],
    )


@contract
def test_decorate_forms(bench):
    """decorate returns what it was given, and casts only at O2."""
    layer = bench.layer(nn.Linear(2, 2))
    sgd = optimizer.SGD(parameters=layer.parameters())
    for level, dtype in (("O1", "fp32"), ("O2", bench.case.dtype)):
        for models in (layer, [layer]):
            for optimizers in (None, sgd, [sgd]):
                returned = paddle.amp.decorate(models, optimizers, level, bench.half)
                wanted = (models, optimizers) if optimizers else models
                yield f"decorate at {level} returns what it was given", returned == wanted, True
        yield f"decorate at {level} leaves the weights in {dtype}", dtype_name(layer.weight), dtype
        frozen = bench.layer(nn.Linear(2, 2, paddle.ParamAttr(trainable=False), False))
        frozen.register_buffer("table", paddle.ones([1]))
        paddle.amp.decorate(frozen, None, level, bench.half)
        seen = list(map(dtype_name, frozen.state_dict().values()))
        yield f"decorate at {level} treats a frozen layer alike", seen, [dtype] * 2


def _cast(bench, cast):
    """Return whether the values, the parameter and `trainable` are kept, and then each dtype."""
    layer = bench.layer(filled(nn.Sequential(nn.Linear(2, 2))))
    layer[0].register_buffer("table", paddle.ones([1]))
    weight = layer[0].weight
    before = [to_numpy(tensor).copy() for tensor in layer.state_dict().values()]
    cast(layer)
    return [
        all(map(np.array_equal, map(to_numpy, layer.state_dict().values()), before)),
        layer[0].weight is weight,
        weight.trainable,
        *map(dtype_name, layer.state_dict().values()),
    ]


@contract
def test_cast_layers(bench):
    """Layer.to, float16, bfloat16 and float cast in place."""
    half = [True, True, True, *[bench.case.dtype] * 3]
    yield "Layer.to casts in place", _cast(bench, lambda layer: layer.to(dtype=bench.half)), half
    yield (
        "the dtype's own method casts",
        _cast(bench, lambda layer: getattr(layer, bench.half)()),
        half,
    )
    back = _cast(bench, lambda layer: layer.to(dtype=bench.half).float())
    yield "Layer.float casts back", back, [True, True, True, *["fp32"] * 3]


@contract
def test_layer_astype(bench):
    """Layer.astype casts parameters and buffers."""
    seen = _cast(bench, lambda layer: layer.astype(bench.half))
    yield "Layer.astype keeps the values", seen[0], True
    yield "Layer.astype casts parameters and buffers", seen[3:], [bench.case.dtype] * 3


@contract(on=["bf16"])
def test_needless_scaler(bench):
    """A scaler that is left on under bf16 changes nothing.

    A script that was written for fp16 is switched to bf16, and keeps its scaler.
    """
    for is_dynamic in (True, False):
        weight = bench.parameter()
        scaler = bench.scaler(init_loss_scaling=8.0, use_dynamic_loss_scaling=is_dynamic)
        sgd = bench.optimizer(optimizer.SGD(0.25, [weight]))
        for _ in range(2):
            with paddle.amp.auto_cast(dtype=bench.half):
                loss = bench.loss([weight])
            scaler.scale(loss).backward()
            scaler.step(sgd)
            scaler.update()
            sgd.clear_grad()
        yield f"under bf16, dynamic={is_dynamic} takes plain steps", weight, WEIGHT - GRADIENT / 2


def _master_weights(bench, kind, options):
    """Each step alone is too small for half precision to keep."""
    results = []
    for level in ("O2", "O1"):
        layer = nn.ParameterList([bench.parameter()])
        stepper = kind(
            learning_rate=ROUNDING[bench.case.dtype] / 16, parameters=layer.parameters(), **options
        )
        paddle.amp.decorate(layer, stepper, level, bench.half)
        for _ in range(16):
            bench.step(stepper, layer.parameters(), [np.sign(GRADIENT)])
        results.append(whole(layer[0]))
    claim = f"{kind.__name__}({options}) adds small steps up in a master weight"
    yield claim, results[0], rounded(results[1], bench.case.dtype)
    yield f"{kind.__name__}({options}) moves the weight", bool((results[0] != WEIGHT).any()), True


@contract(on=["single"])
def test_other_optimizers(bench):
    """The other optimizers add small steps up in a master weight."""
    kinds = [(optimizer.Adam, {}), (optimizer.Lamb, {})]
    if bench.half == "float16":  # CUDA has no bf16 kernels for these
        nesterov = {"momentum": 0.5, "use_nesterov": True}
        kinds += [(optimizer.Momentum, nesterov), (optimizer.RMSProp, {}), (optimizer.Adamax, {})]
    for kind, options in kinds:
        yield from contained(kind.__name__, _master_weights, bench, kind, options)


@contract
def test_clipping_functions(bench):
    """clip_grad_norm_ and clip_grad_value_ obey their arguments."""
    for order in (2.0, 1.0, np.inf):
        weights = [bench.parameter(), bench.parameter()]
        bench.loss(weights, [GRADIENT, 2 * GRADIENT]).backward()
        norm = float(np.linalg.norm([*GRADIENT, *(2 * GRADIENT)], order))
        reported = nn.utils.clip_grad_norm_(weights, norm / 2, order)
        yield (
            f"clip_grad_norm_ obeys norm_type={order}",
            [reported, weights[1].grad],
            [norm, GRADIENT],
        )
    nn.utils.clip_grad_value_(weights, 0.5)
    yield "clip_grad_value_ bounds each value", weights[1].grad, GRADIENT.clip(-0.5, 0.5)


@contract(on=["dp2", "tp2"])
def test_clipping_split_gradients(bench):
    """clip_grad_norm_ takes the norm of the whole gradient."""
    mesh, values = mesh_of(dp=bench.case.ranks), numbers(0, 4, 4)
    # The 2-norm of shards is wrong in the op itself, which the op tests show.
    for form, weight_dim, rows_dim, order in (("a partial sum", None, 0, 2), ("shards", 0, 1, 1)):
        weight = split(np.float32(WEIGHT), mesh, weight_dim, grad=True)
        (split(values, mesh, rows_dim) * weight).sum().backward()
        norm = float(np.linalg.norm(values.sum(0), order))
        reported = nn.utils.clip_grad_norm_([weight], norm / 2, order)
        seen = [whole(reported).item(), whole(weight.grad)]
        yield f"clip_grad_norm_ bounds a gradient that is {form}", seen, [norm, values.sum(0) / 2]


@contract
def test_refused_misuse(bench):
    """A misuse that would train with wrong numbers, or without mixed precision, raises."""

    def enter(**options):
        with paddle.amp.auto_cast(**options):
            pass

    layer, decorate = nn.Linear(2, 2), paddle.amp.decorate
    misuses = {
        "an unknown level": lambda: enter(level="O3"),
        "an unknown dtype": lambda: enter(dtype="fp16"),
        "an op on both lists": lambda: enter(custom_white_list=["exp"], custom_black_list=["exp"]),
        "decorate at an unknown level": lambda: decorate(layer, level="O3"),
        "decorate to fp32": lambda: decorate(layer, level="O2", dtype="float32"),
        "decorate of no layer": lambda: decorate([layer.weight], level="O2"),
        "decorate of no optimizer": lambda: decorate(layer, [layer], "O2", bench.half),
        "an unknown save_dtype": lambda: decorate(layer, None, "O2", bench.half, save_dtype="int8"),
        "excluded_layers by name": lambda: decorate(
            layer, None, "O2", bench.half, excluded_layers="x"
        ),
        "a scale that cannot grow": lambda: bench.scaler(incr_ratio=0.5),
        "a scale that cannot shrink": lambda: bench.scaler(decr_ratio=2.0),
        "an empty scaler state": lambda: bench.scaler().load_state_dict({}),
    }
    for name, misuse in misuses.items():
        yield f"{name} is refused", refusal(misuse), "refused"
    weight, scaler = bench.parameter(), bench.scaler()
    sgd = bench.optimizer(optimizer.SGD(0.25, [weight]))
    scaler.scale(bench.loss([weight])).backward()
    scaler.step(sgd)
    yield "a second step without update is refused", refusal(scaler.step, sgd), "refused"
    yield "unscaling after the step is refused", refusal(scaler.unscale_, sgd), "refused"
    yield near("a refused step changes nothing", whole(weight), WEIGHT - GRADIENT / 4, 1e-6)
