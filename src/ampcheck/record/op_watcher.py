"""Reports each call that this rank makes to certain ops with distributed tensors."""

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

import paddle
import paddle.incubate.nn.functional

from ampcheck.errors import MissingName
from ampcheck.paddle_internals import setting
from ampcheck.record.op_calls import OpCall, Placed, api_of
from ampcheck.record.placements import placement_words

_CONVOLUTIONS: dict[Any, str] = {
    paddle.nn.Conv2D: "F.conv2d",
    paddle.nn.Conv3D: "F.conv3d",
}
"""These layers do not call the public function, so their `forward` is watched."""


@contextlib.contextmanager
def watching(ops: Collection[str], on_call: Callable[[OpCall], None]) -> Iterator[None]:
    """Watch each op under every name that Paddle gives it, and as a method of tensors."""
    watchers: dict[int, Any] = {}
    for op in ops:
        with contextlib.suppress(AttributeError):  # this Paddle has no such op to call
            function = functools.reduce(getattr, api_of(op).split(".")[1:], paddle)
            watchers[id(function)] = _watcher(op, function, on_call)
            if (method := getattr(paddle.Tensor, op.rpartition(".")[2], None)) is not None:
                watchers.setdefault(id(method), _watcher(op, method, on_call))
    layers = [layer for layer, op in _CONVOLUTIONS.items() if op in ops]
    watchers |= {id(layer.forward): _layer_watcher(layer, on_call) for layer in layers}
    modules = [
        module for name, module in list(sys.modules.items()) if name.split(".")[0] == "paddle"
    ]
    found = [
        (owner, name, value)
        for owner in (paddle.Tensor, *layers, *modules)
        for name, value in vars(owner).items()
        if id(value) in watchers
    ]
    for owner, name, value in found:
        setattr(owner, name, watchers[id(value)])
    try:
        yield
    finally:
        for owner, name, value in found:
            setattr(owner, name, value)


def _watcher(op: str, function: Any, on_call: Callable[[OpCall], None]) -> Any:
    @functools.wraps(function)
    def watched(*arguments: Any, **named: Any) -> Any:
        # Test this first: paddle.jit.to_static traces into here, and cannot build an OpCall.
        if _has_distributed_tensor([*arguments, *named.values()]):
            on_call(OpCall(op, _described(arguments), {k: _described(v) for k, v in named.items()}))
        return function(*arguments, **named)

    return watched


def _layer_watcher(kind: Any, on_call: Callable[[OpCall], None]) -> Any:
    forward, report = kind.forward, _watcher(_CONVOLUTIONS[kind], lambda *_, **__: None, on_call)

    @functools.wraps(forward)
    def watched(layer: Any, x: Any) -> Any:
        with contextlib.suppress(MissingName):
            options = {name: setting(layer, name) for name in ("groups", "data_format")}
            report(x, layer.weight, **options)
        return forward(layer, x)

    return watched


def _has_distributed_tensor(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any([_has_distributed_tensor(item) for item in value])  # noqa: C419
    return isinstance(value, paddle.Tensor) and bool(value.is_dist())


def _described(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    if not isinstance(value, paddle.Tensor):
        return value
    if not value.is_dist():
        return Placed(tuple(value.shape))
    return Placed(tuple(value.shape), placement_words(value), tuple(value.process_mesh.shape))
