"""auto_cast's default lists and other levels, and decorate's other arguments."""

import os

import paddle
import paddle.nn.functional as F
from helpers import refusal, refusals
from paddle import nn

from ampcheck.contracts.bench import GRADIENT, contract
from ampcheck.record.recorder import dtype_name

_NEED_FP32 = {
    **{
        name: getattr(paddle, name)
        for name in (
            *("exp", "expm1", "log", "log2", "log10", "square", "rsqrt", "reciprocal"),
            *("sum", "mean", "prod", "cumsum", "tan", "sinh", "cosh"),
        )
    },
    **{name: getattr(F, name) for name in ("softmax", "log_softmax", "softplus")},
    "pow": lambda x: paddle.pow(x, 3),
    "layer_norm": lambda x: F.layer_norm(x, 2),
    "group_norm": lambda x: F.group_norm(x.reshape([1, 2, 2]), 1),
    "cross_entropy": lambda x: F.cross_entropy(x, paddle.zeros([2], "int64"), reduction="none"),
    "nll_loss": lambda x: F.nll_loss(x, paddle.zeros([2], "int64")),
}
"""Their results can leave half's range, or are long sums."""
_GAIN_FROM_HALF = {
    "matmul": lambda x: paddle.matmul(x, x),
    "linear": lambda x: F.linear(x, x),
    "conv2d": lambda x: F.conv2d(x.reshape([1, 1, 2, 2]), x.reshape([1, 1, 2, 2])),
}


@contract
def test_default_lists(bench):
    """Ops that can leave half's range run in fp32, and products in half."""
    full = paddle.full([2, 2], 0.5)
    half = full.astype(bench.half)
    with paddle.amp.auto_cast(level="O1", dtype=bench.half):
        widened = {name: dtype_name(op(half)) for name, op in _NEED_FP32.items()}
    for name, dtype in widened.items():
        yield f"O1 computes {name} in fp32", dtype, "fp32"
    for level in ("OD", "O1", "O2"):
        with paddle.amp.auto_cast(level=level, dtype=bench.half):
            narrowed = {name: dtype_name(op(full)) for name, op in _GAIN_FROM_HALF.items()}
        for name, dtype in narrowed.items():
            yield f"{level} computes {name} in half", dtype, bench.case.dtype


@contract
def test_levels_and_lone_lists(bench):
    """Each level is obeyed, and each custom list on its own."""
    full, half = bench.tensor([[1.0]]), bench.case.dtype
    situations = [
        ({"level": "O0"}, ["fp32", "fp32"]),
        ({"level": "OD"}, [half, "fp32"]),
        ({"level": "o1"}, [half, half]),
        *(
            situation
            for level in ("O1", "O2")
            for situation in (
                ({"level": level, "custom_black_list": {"matmul", "matmul_v2"}}, ["fp32"] * 2),
                ({"level": level, "custom_black_list": ("relu",)}, [half, "fp32"]),
                ({"level": level}, [half, half]),
            )
        ),
    ]
    for options, wanted in situations:
        with paddle.amp.auto_cast(dtype=bench.half, **options):
            product = paddle.matmul(full, full)
            dtypes = [dtype_name(product), dtype_name(F.relu(product))]
        # A set's order differs between processes, and a claim's text must not.
        shown = {key: sorted(v) if isinstance(v, set) else v for key, v in options.items()}
        yield f"a matmul and its relu obey auto_cast({shown})", dtypes, wanted
    for listed, dtype in ((["relu"], half), (None, "fp32")):
        with paddle.amp.auto_cast(custom_white_list=listed, dtype=bench.half):
            seen = dtype_name(F.relu(full))
        yield f"relu of fp32 obeys custom_white_list={listed} alone", seen, dtype


def _dtypes(*layers):
    return [dtype_name(layer.parameters()[0]) for layer in layers]


@contract
def test_decorated_lists(bench):
    """decorate treats every model and optimizer of a list."""
    for master_weight in (None, True, False):
        models = [bench.layer(nn.Linear(2, 2, bias_attr=False)) for _ in range(2)]
        optimizers = [paddle.optimizer.AdamW(parameters=model.parameters()) for model in models]
        returned = paddle.amp.decorate(models, optimizers, "O2", bench.half, master_weight)
        yield "decorate returns its models and optimizers", returned == (models, optimizers), True
        yield "decorate casts every model of a list", _dtypes(*models), [bench.case.dtype] * 2
        for model, optimizer in zip(models, optimizers, strict=True):
            model.weight.astype("float32").sum().backward()
            bench.optimizer(optimizer).step()
        masters = ["master_weights" in optimizer.state_dict() for optimizer in optimizers]
        claim = f"every optimizer of a list obeys master_weight={master_weight}"
        yield claim, masters, [master_weight is not False] * 2


@contract
def test_kept_in_fp32(bench):
    """Norms and excluded layers stay in fp32, and integers stay integers."""
    half = bench.case.dtype
    for form in ("instance", "type"):
        layers = [nn.Linear(2, 2), nn.Linear(2, 2), nn.Embedding(2, 2)]
        excluded = layers[1] if form == "instance" else nn.Linear
        models = [bench.layer(nn.Sequential(layer)) for layer in layers]
        paddle.amp.decorate(models, None, "O2", bench.half, excluded_layers=excluded)
        wanted = [half if form == "instance" else "fp32", "fp32", half]
        yield f"excluded_layers takes a bare {form}", _dtypes(*layers), wanted
    batch = [nn.BatchNorm(2), nn.BatchNorm1D(2), nn.BatchNorm2D(2), nn.BatchNorm3D(2)]
    batch.append(nn.SyncBatchNorm(2))
    other = [nn.LayerNorm(2), nn.InstanceNorm1D(2), nn.InstanceNorm2D(2), nn.InstanceNorm3D(2)]
    network = bench.layer(nn.Sequential(*batch, *other))
    network.register_buffer("positions", paddle.to_tensor([4097]))
    paddle.amp.decorate(network, None, "O2", bench.half)
    yield "batch norms stay in fp32", _dtypes(*batch), ["fp32"] * 5
    wanted = ["fp32" if half == "fp16" else half] * 4
    yield "layer and instance norms stay in fp32 under fp16 only", _dtypes(*other), wanted
    yield "decorate leaves integer buffers alone", network.positions, [4097]


@contract
def test_save_dtype(bench):
    """save_dtype changes the state dict only."""
    network = bench.layer(nn.Sequential(nn.Linear(2, 2)))
    paddle.amp.decorate(network, None, "O2", bench.half, save_dtype="float32")
    saved = [dtype_name(tensor) for tensor in network.state_dict().values()]
    wanted = ["fp32", "fp32", bench.case.dtype]
    yield "save_dtype changes the state dict only", [*saved, *_dtypes(network)], wanted


@contract(on=["single"])
def test_excluded_lists(bench):
    """excluded_layers takes a list of types and instances, and an instance keeps its sublayers."""
    inner, embedding, plain = nn.Linear(2, 2), nn.Embedding(2, 2), nn.Linear(2, 2)
    block = nn.Sequential(inner)
    models = [nn.Sequential(block, plain), embedding]
    paddle.amp.decorate(models, None, "O2", bench.half, excluded_layers=[block, nn.Embedding])
    wanted = ["fp32", "fp32", bench.case.dtype]
    yield "a list excludes its types and instances", _dtypes(inner, embedding, plain), wanted
    options = {"level": "O2", "dtype": bench.half}
    yield from refusals(
        {
            "an excluded type that is no layer": lambda: paddle.amp.decorate(
                plain, excluded_layers=[int], **options
            ),
            "a list with a function for a layer": lambda: paddle.amp.decorate(
                [plain, print], **options
            ),
        }
    )


@contract(on=["dp2"])
def test_decorated_too_late(bench):
    """decorate refuses a model that DataParallel has wrapped, whose buckets have the old dtype."""
    wrapped = paddle.DataParallel(nn.Linear(2, 2))
    for form, models in (("alone", wrapped), ("in a list", [wrapped])):
        seen = refusal(paddle.amp.decorate, models, level="O2")
        yield f"a DataParallel model is refused {form}", seen, "refused"


@contract(on=["fp16-O1"])
def test_fused_layers(bench):
    """decorate casts a fused layer's products to fp16, and keeps its norm in fp32."""
    fused = paddle.incubate.nn
    for layer in (fused.FusedFeedForward(4, 4), fused.FusedMultiHeadAttention(4, 2)):
        paddle.amp.decorate(layer, level="O2")
        named = dict(layer.named_parameters())
        wanted = ["fp32" if "ln" in name else "fp16" for name in named]
        seen = list(map(dtype_name, named.values()))
        yield f"{type(layer).__name__} keeps only its norm in fp32", seen, wanted


@contract(on=["bf16-O2"])
def test_saved_names(bench):
    """save_dtype acts on a lone layer too, keeps the tensors' names, and leaves integers alone."""
    layer = nn.Linear(2, 2, bias_attr=False)
    layer.register_buffer("count", paddle.to_tensor([2**24 + 1]))
    paddle.amp.decorate(layer, None, "O2", bench.half, save_dtype="float32")
    weight, count = layer.state_dict().values()
    seen = [dtype_name(weight), weight.name == layer.weight.name, count.dtype == paddle.int64]
    yield "save_dtype keeps names and integers", seen, ["fp32", True, True]


@contract(on=["tp2"])
def test_main_gradients(bench):
    """With FLAGS_enable_tensor_fusion, master gradients add up in each parameter's main_grad."""
    network = nn.ParameterList([bench.parameter()])
    paddle.amp.decorate(network, None, "O2", bench.half, master_grad=True)
    os.environ["FLAGS_enable_tensor_fusion"] = "1"  # noqa: SIM112
    for size in (1, 2.0**-10):
        with paddle.amp.auto_cast(level="O2", dtype=bench.half):
            output = network[0] * bench.tensor(size * GRADIENT).astype(bench.half)
        output.astype("float32").sum().backward()
    yield "main_grad is the sum in fp32", network[0].main_grad, (1 + 2.0**-10) * GRADIENT
