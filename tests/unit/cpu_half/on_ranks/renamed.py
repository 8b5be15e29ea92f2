"""Takes private names out of this rank's Paddle, and installs the parts that use them again."""

import importlib

import paddle

from ampcheck.cpu_half import autocast, degradation, static_graph
from ampcheck.errors import MissingName


def outcome(use):
    try:
        use()
    except MissingName as error:
        return str(error)
    return "works"


def cast(dtype, enable=True):
    with paddle.amp.auto_cast(enable, dtype=dtype):
        paddle.eye(2) @ paddle.eye(2)


def attempt(payload):
    module = importlib.import_module("paddle.amp.auto_cast")
    del module._is_custom_device_bfloat16_supported
    autocast.install()
    module._is_custom_device_bfloat16_supported = lambda: False  # Paddle finds it by its new name
    tried = {dtype: outcome(lambda dtype=dtype: cast(dtype)) for dtype in ("float16", "bfloat16")}
    tried["disabled"] = outcome(lambda: cast("float16", enable=False))
    tried["scaler"] = outcome(paddle.amp.GradScaler)
    del paddle.amp.grad_scaler._dygraph_tracer, paddle.base.executor._StandaloneExecutor
    autocast.install()
    with degradation.needed_for(degradation.STATIC):
        static_graph.install()
    tried["scaler, later"] = outcome(paddle.amp.GradScaler)
    tried["static"] = outcome(lambda: paddle.distributed.to_static(paddle.nn.Linear(1, 1)))
    return tried
