"""Sees the calls that this rank makes to Paddle's ops, under whichever name it calls them."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from types import ModuleType
from unittest import mock

import paddle
import paddle.incubate.nn.functional

from ampcheck.errors import MissingName
from ampcheck.paddle_internals.lookup import setting
from ampcheck.paddle_internals.ops import operations, wrapped_operation
from ampcheck.paddle_types import Function, Layer, PaddleObject, Tensor
from ampcheck.record.op_calls import OpCall, Placed, api_of
from ampcheck.record.placements import placement_words

_CONVOLUTIONS: dict[type[Layer], str] = {
    paddle.nn.Conv2D: "F.conv2d",
    paddle.nn.Conv3D: "F.conv3d",
}
"""These layers do not call the public function, so their `forward` is watched."""
_OPERATORS = {
    **dict.fromkeys(("__add__", "__radd__"), "add"),
    **dict.fromkeys(("__sub__", "__rsub__"), "subtract"),
    **dict.fromkeys(("__mul__", "__rmul__"), "multiply"),
    **dict.fromkeys(("__truediv__", "__rtruediv__"), "divide"),
    **dict.fromkeys(("__mod__", "__rmod__"), "remainder"),
    **dict.fromkeys(("__pow__", "__rpow__"), "pow"),
    **dict.fromkeys(("__matmul__", "__rmatmul__"), "matmul"),
    "__getitem__": "slice",
    "__setitem__": "set_value_",
}
"""Paddle runs these from C++, past the ops' Python bindings."""
_SCALING = ("__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__", "__truediv__")
"""With a Python number, these run the op `scale`."""
_NOT_COMPUTING = re.compile(
    r"_|c_(?!softmax|embedding)|all_|empty|.*(shard|dtensor|send|recv|program|mp_allreduce)"
)
_ENLARGING = ("multiply", "square", "pow", "exp", "sum")
_ENLARGING_OPERATORS = ("__mul__", "__rmul__", "__pow__", "__matmul__")
_on_enlarged: list[Callable[[Tensor], None]] = []
_enlarging_wrappers = contextlib.ExitStack()

Interceptor = Callable[
    [str, Callable[..., PaddleObject], tuple[PaddleObject, ...], dict[str, PaddleObject]],
    PaddleObject,
]
"""Takes an op's name, function, arguments and named arguments, and returns its result."""


@contextlib.contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Route every op through `interceptor`. A PyLayer that is not Paddle's own counts as one op."""

    def routed(op: str, function: Function) -> Function:
        may_scale = any(function is getattr(paddle.Tensor, name) for name in _SCALING)

        @functools.wraps(function)
        def call(*arguments: PaddleObject, **named: PaddleObject) -> PaddleObject:
            is_scale = may_scale and isinstance(arguments[-1], int | float)
            return interceptor("scale" if is_scale else op, function, arguments, named)

        return call

    def apply(kind: PaddleObject, *arguments: PaddleObject, **named: PaddleObject) -> PaddleObject:
        function = super(paddle.autograd.PyLayer, kind).apply
        if kind.__module__.startswith("paddle."):
            return function(*arguments, **named)
        return interceptor(kind.__name__, function, arguments, named)

    ops = [(op, function) for op, function in operations().items() if not _NOT_COMPUTING.match(op)]
    ops += [
        (op, getattr(paddle.Tensor, name))
        for name, op in _OPERATORS.items()
        if hasattr(paddle.Tensor, name)
    ]
    watchers = {id(function): routed(op, function) for op, function in ops if callable(function)}
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    with (
        _replacing(watchers, [paddle.Tensor, *modules]),
        mock.patch.object(paddle.autograd.PyLayer, "apply", classmethod(apply)),
    ):
        yield


@contextlib.contextmanager
def watching(ops: Collection[str], on_call: Callable[[OpCall], None]) -> Iterator[None]:
    """Report each call of these ops that has a distributed tensor, also as a tensor's method."""
    watchers: dict[int, Function] = {}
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
    with _replacing(watchers, [paddle.Tensor, *layers, *modules]):
        yield


@contextlib.contextmanager
def _replacing(watchers: Mapping[int, Function], owners: list[object]) -> Iterator[None]:
    """Replace functions, given by their ids, under every name that these owners have for them."""
    found = [
        (owner, name, value)
        for owner in owners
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


def _watcher(op: str, function: Function, on_call: Callable[[OpCall], None]) -> Function:
    @functools.wraps(function)
    def watched(*arguments: PaddleObject, **named: PaddleObject) -> PaddleObject:
        # Test this first: paddle.jit.to_static traces into here, and cannot build an OpCall.
        if _has_distributed_tensor([*arguments, *named.values()]):
            on_call(OpCall(op, _described(arguments), {k: _described(v) for k, v in named.items()}))
        return function(*arguments, **named)

    return watched


def _layer_watcher(kind: type[Layer], on_call: Callable[[OpCall], None]) -> Function:
    forward, report = kind.forward, _watcher(_CONVOLUTIONS[kind], lambda *_, **__: None, on_call)

    @functools.wraps(forward)
    def watched(layer: Layer, x: Tensor) -> PaddleObject:
        with contextlib.suppress(MissingName):
            options = {name: setting(layer, name) for name in ("groups", "data_format")}
            report(x, layer.weight, **options)
        return forward(layer, x)

    return watched


def _has_distributed_tensor(value: PaddleObject) -> bool:
    if isinstance(value, (list, tuple)):
        return any([_has_distributed_tensor(item) for item in value])  # noqa: C419
    return isinstance(value, paddle.Tensor) and bool(value.is_dist())


def _described(value: PaddleObject) -> PaddleObject:
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    if not isinstance(value, paddle.Tensor):
        return value
    if not value.is_dist():
        return Placed(tuple(value.shape))
    return Placed(tuple(value.shape), placement_words(value), tuple(value.process_mesh.shape))


@contextlib.contextmanager
def watching_enlarging_ops(on_result: Callable[[Tensor], None]) -> Iterator[None]:
    """Report the results of products, powers and sums. Blocks may overlap, and end in any order."""
    if not _on_enlarged:
        for op in _ENLARGING:
            _enlarging_wrappers.enter_context(wrapped_operation(op, _reporting))
        for owner, names in (paddle, _ENLARGING), (paddle.Tensor, _ENLARGING_OPERATORS):
            for name in names:
                _enlarging_wrappers.enter_context(
                    mock.patch.object(owner, name, _reporting(getattr(owner, name)))
                )
    _on_enlarged.append(on_result)
    try:
        yield
    finally:
        _on_enlarged.remove(on_result)
        if not _on_enlarged:
            _enlarging_wrappers.close()


def _reporting(op: Function) -> Function:
    def watched(*arguments: PaddleObject, **options: PaddleObject) -> PaddleObject:
        result = op(*arguments, **options)
        for on_result in _on_enlarged:
            on_result(result)
        return result

    return watched
