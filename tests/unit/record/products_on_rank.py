import paddle
from paddle import nn

from ampcheck.record import op_watcher
from ampcheck.record.products import watching_products


def seen_in(layer, shape, input_dtype="float32", **options):
    seen = []
    with (
        watching_products(lambda made: seen.append([made.result.dtype.name, made.is_promised])),
        paddle.amp.auto_cast(dtype="bfloat16", **options),
    ):
        output = layer(paddle.ones(shape, input_dtype))
    return {"products": seen, "output": output.dtype.name}


def run(_):
    image, volume = [1, 2, 4, 4], [1, 2, 4, 4, 4]
    found = {
        "fused": seen_in(nn.Linear(2, 2), [1, 2]),
        "conv2d": seen_in(nn.Conv2D(2, 2, 3), image),
        "conv2d off": seen_in(nn.Conv2D(2, 2, 3), image, custom_black_list=["conv2d"]),
        "conv3d": seen_in(nn.Conv3D(2, 2, 3), volume),
        "conv3d listed": seen_in(nn.Conv3D(2, 2, 3), volume, custom_white_list=["conv3d"]),
    }
    unlisted = {
        "depthwise_conv2d": (nn.Conv2D(2, 2, 3, groups=2, bias_attr=False), image),
        "conv3d": (nn.Conv3D(2, 2, 3), volume),
    }
    for op, (layer, shape) in unlisted.items():
        paddle.amp.decorate(layer, level="O2", dtype="bfloat16")
        found[f"{op} O2"] = [
            seen_in(layer, shape, "bfloat16", level="O2"),
            seen_in(layer, shape, "float32", level="O2"),
            seen_in(layer, shape, "bfloat16", level="O2", custom_black_list=[op]),
        ]
    paddle.set_flags({"FLAGS_use_legacy_linear": True})
    found["legacy"] = seen_in(nn.Linear(2, 2), [1, 2])
    found["legacy off"] = seen_in(nn.Linear(2, 2), [1, 2], enable=False)
    return found


def compile_while_watched(_payload):
    """Return whether a compiled network gives its eager result while its ops are watched."""
    network = nn.Sequential(nn.Conv2D(1, 2, 3), nn.Flatten(), nn.Softmax())
    x = paddle.ones([2, 1, 4, 4])
    with op_watcher.watching(["F.conv2d", "flatten", "F.softmax"], print):
        compiled = paddle.jit.to_static(lambda x: paddle.flatten(network(x)))(x)
    return bool(paddle.allclose(compiled, network(x).flatten()))
