"""Runs each op of one step again in fp32, forward and backward, to find a failure's culprit."""

import contextlib
import functools
import inspect
import os
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase

from ampcheck import codec
from ampcheck.cases.orders import AuditOrders
from ampcheck.checks.verdict import Culprit, LayerError
from ampcheck.launch import heartbeat
from ampcheck.paddle_internals.amp import amp_suspended, wrap_decorate
from ampcheck.paddle_internals.tensors import local_part
from ampcheck.paddle_types import Layer, Nested, PaddleObject, Tensor
from ampcheck.record.halves import widened
from ampcheck.record.op_watcher import intercepting
from ampcheck.record.recorder import dtype_name, is_float
from ampcheck.running.culprits import RankAudit
from ampcheck.running.op_faults import Fault, History, Operand, Reach, Result, distance

NETWORK_WRAPPERS = (paddle.DataParallel, MetaParallelBase)
"""Layers are named as in the network that these hold, which is the one that a cure changes."""
_HALVES = (paddle.float16, paddle.bfloat16)
_LIBRARIES = ("<", sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_UPDATING = ("paddle.optimizer.", "paddle.nn.clip")
_KEEP_THEIR_INPUTS = ("slice", "embedding")
"""A copy of the input would detach a view from its base, or meet a sparse gradient."""
_COPYING_METHODS = ("detach", "clone", "__deepcopy__")
"""They return a tensor's own values, and call no op that can be intercepted."""


def watch_buffers(orders: AuditOrders) -> None:
    """Treat decorate's cast of each buffer as an op, so that a later audit can blame it."""

    def watched(decorate: PaddleObject, *arguments: PaddleObject, **named: PaddleObject) -> Nested:
        before = [
            (layer, buffer, buffer.detach().clone())
            for network in paddle.utils.flatten(arguments[0] if arguments else named["models"])
            for layer in network.sublayers(include_self=True)
            for buffer in layer.buffers(include_sublayers=False)
            if buffer.dtype == paddle.float32 and local_part(buffer) is not None
        ]
        result, culprit = decorate(*arguments, **named), _site("decorate", orders.step, 0).culprit
        for layer, buffer, fp32 in before:
            site = Fault(replace(culprit, layer_class=type(layer).__name__), 0, id(layer))
            if buffer.dtype in _HALVES and (
                cast := _result(site, [], orders.dtype, buffer, fp32, fp32)
            ):
                buffer.ampcheck_fp32, buffer.ampcheck_hash = fp32, _hash(buffer)
                buffer.ampcheck_history = cast.forward()
        return result

    wrap_decorate(lambda call: functools.wraps(call)(functools.partial(watched, call)))


@contextlib.contextmanager
def auditing(orders: AuditOrders, layers: Callable[[], Iterable[Layer]]) -> Iterator[None]:
    """Audit the ops of the block, and write this rank's result. `layers` includes the networks."""
    audit, backward = _Audit(orders, layers), paddle.Tensor.backward

    @functools.wraps(backward)
    def watched_backward(*arguments: PaddleObject, **named: PaddleObject) -> PaddleObject:
        with mock.patch.object(audit, "is_in_backward", True):
            return backward(*arguments, **named)

    with (
        intercepting(audit.run),
        _following_copies(audit),
        mock.patch.object(paddle.Tensor, "backward", watched_backward),
    ):
        yield
    audit.is_in_op = True  # the script's modules may still hold routed ops
    with amp_suspended(), np.errstate(all="ignore"):
        audit.judge_gradients()
    audit.write()


@contextlib.contextmanager
def _following_copies(audit: "_Audit") -> Iterator[None]:
    """Give a copy its source's fp32 value. Taken as exact, it would make `z - z.detach()` wrong."""

    def following(method: PaddleObject, source_at: int = 0) -> PaddleObject:
        def call(*arguments: PaddleObject, **named: PaddleObject) -> PaddleObject:
            result = method(*arguments, **named)
            if not audit.is_in_op and len(arguments) > source_at:
                _inherit(arguments[0] if source_at else result, arguments[source_at])
            return result

        return call

    kind = paddle.Tensor
    methods = {name: following(getattr(kind, name)) for name in _COPYING_METHODS}
    methods["copy_"] = following(kind.copy_, source_at=1)
    methods["data"] = property(following(kind.data.__get__), kind.data.__set__)
    with (
        mock.patch.multiple(kind, **methods),
        mock.patch.object(paddle, "to_tensor", following(paddle.to_tensor)),
    ):
        yield


def _inherit(copy: Tensor, source: Tensor) -> Tensor:
    """A parameter gets no fp32 value, as in `_judge`."""
    is_same = hasattr(source, "ampcheck_fp32") and copy.dtype == source.dtype
    if is_same and not hasattr(copy, "trainable"):
        copy.ampcheck_fp32, copy.ampcheck_hash = source.ampcheck_fp32, source.ampcheck_hash
        copy.ampcheck_history = getattr(source, "ampcheck_history", History())
    return copy


@dataclass
class _Call:
    site: Fault
    function: Callable[..., PaddleObject]
    arguments: Nested
    """The positional and the named ones."""
    random_state: PaddleObject
    operands: list[Operand]
    infinite_results: list[Operand] = field(default_factory=list)
    """A gradient may be computed from the result, as exp's is."""
    incoming: dict[int, Tensor] = field(default_factory=dict)
    """The gradient of each result, by its position among the float results."""
    outgoing: dict[int, Tensor] = field(default_factory=dict)
    """The gradient that the op gave each input, by its position among the float inputs."""

    def in_fp32(
        self, is_chain: bool, with_graph: bool = False
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the float inputs and results of the op on fp32 copies, which it may change."""

        def widen(value: Nested) -> Nested:
            if not isinstance(value, paddle.Tensor):
                is_half = isinstance(value, type(paddle.float16)) and value in _HALVES
                return paddle.float32 if is_half else value
            source: Tensor = getattr(value, "ampcheck_fp32", value) if is_chain else value
            copy = source.detach().astype("float32") if source.dtype in _HALVES else source.detach()
            copy = copy.clone()
            copy.stop_gradient = not (with_graph and is_float(copy))
            return copy

        paddle.set_rng_state(self.random_state)
        # Some ops take only half inputs. Their results are then not judged.
        with contextlib.suppress(Exception), paddle.set_grad_enabled(with_graph):
            arguments, named = _mapped(widen, self.arguments)
            result = self.function(*arguments, **named)
            return _floats([arguments, named]), _floats(arguments[:1] if result is None else result)
        return [], []

    def fp32_gradients(self, is_chain: bool) -> dict[int, Tensor]:
        inputs, results = self.in_fp32(is_chain, with_graph=True)
        with contextlib.suppress(Exception):  # as above
            outputs = [results[index] for index in self.incoming]
            given = [self.incoming[i].astype(results[i].dtype) for i in self.incoming]
            paddle.autograd.backward(outputs, given)
            return {index: inputs[index].grad for index in self.outgoing}
        return {}


class _Audit:
    def __init__(self, orders: AuditOrders, layers: Callable[[], Iterable[Layer]]) -> None:
        self._layers, self._has_written = layers, False
        self._orders, self.is_in_backward, self.is_in_op = orders, False, False
        self._calls: list[_Call] = []
        self._faults: dict[int, Fault] = {}
        self._errors: dict[int, tuple[float, float]] = {}
        """By layer, the error of its last result, and the largest own error of its ops."""
        self._count = 0

    def run(
        self,
        op: str,
        function: PaddleObject,
        arguments: tuple[PaddleObject, ...],
        named: PaddleObject,
    ) -> PaddleObject:
        is_other_thread = threading.current_thread() is not threading.main_thread()
        # In a backward pass, only recompute builds a graph.
        is_gradient = self.is_in_backward and not paddle.is_grad_enabled()
        if self.is_in_op or is_other_thread or is_gradient or not paddle.in_dynamic_mode():
            return function(*arguments, **named)
        self.is_in_op = True
        try:
            with np.errstate(all="ignore"):
                return self._audited(op, function, (arguments, named))
        finally:
            self.is_in_op = False

    def _audited(self, op: str, function: PaddleObject, given: Nested) -> PaddleObject:
        """Each rank makes the same calls whatever the values are, since an op may communicate."""
        self._count += 1
        heartbeat()
        for tensor in _floats(given):
            # A collective writes into its tensor unseen, which leaves the fp32 value stale.
            if hasattr(tensor, "ampcheck_fp32") and tensor.ampcheck_hash != _hash(tensor):
                del tensor.ampcheck_fp32
                tensor.ampcheck_history = History()
        operands = [
            Operand.of(values, getattr(tensor, "ampcheck_history", History()))
            for tensor in _floats(given)
            if (values := _values(tensor)) is not None
        ]
        site = _site(op, self._orders.step, self._count)
        call = _Call(site, function, given, paddle.get_rng_state(), operands)
        has_graph = paddle.is_grad_enabled() and not op.endswith("_")
        with amp_suspended():
            (_, own), (_, chain) = call.in_fp32(is_chain=False), call.in_fp32(is_chain=True)
            if has_graph and op not in _KEEP_THEIR_INPUTS:
                call.arguments = _mapped(_watchable, given)
        paddle.set_rng_state(call.random_state)
        arguments, named = call.arguments
        result = function(*arguments, **named)
        results = _floats(arguments[:1] if result is None else result)
        if len(results) == len(own) == len(chain):
            for versions in zip(results, own, chain, strict=True):
                self._judge(call, *versions)
        if call.arguments is not given and not all(tensor.stop_gradient for tensor in results):
            self._calls.append(call)
            for kept, tensors in (call.incoming, results), (call.outgoing, _floats(call.arguments)):
                for index, tensor in enumerate(tensors):
                    if not tensor.stop_gradient:
                        tensor.register_hook(functools.partial(self._keep, kept, index))
        return result

    def _keep(self, kept: dict[int, Tensor], index: int, gradient: Tensor) -> None:
        if gradient is not None and (gradient.is_dist() or local_part(gradient) is not None):
            kept[index] = gradient.detach().clone()

    def _judge(self, call: _Call, actual: Tensor, own: Tensor, chain: Tensor) -> None:
        if not _is_placed_like(actual, own, chain):
            return
        # A parameter is changed in ways that no op shows, which would leave its fp32 value stale.
        is_kept = not hasattr(actual, "trainable")
        if is_kept:
            actual.ampcheck_fp32, actual.ampcheck_hash = chain, _hash(actual)
        if result := _result(call.site, call.operands, self._orders.dtype, actual, own, chain):
            history = result.forward()
            if not (output := Operand.of(result.actual, history)).is_finite:
                call.infinite_results.append(output)
            if is_kept:
                actual.ampcheck_history = history
            if history.cause:
                self._faults[id(history.cause)] = history.cause
                if history.cause.reach is Reach.LOSS and not self._has_written:
                    self.write()  # a script may raise when it sees this loss
            if call.site.culprit.direction == "forward" and not self.is_in_backward:
                _, worst = self._errors.pop(history.layer, (0.0, 0.0))
                own_error = max(worst, distance(result.actual, result.own))
                self._errors[history.layer] = history.error, own_error

    def judge_gradients(self) -> None:
        for order, call in enumerate(reversed(self._calls), self._count + 1):
            heartbeat()
            if not call.incoming or not call.outgoing:
                continue
            own, chain = call.fp32_gradients(is_chain=False), call.fp32_gradients(is_chain=True)
            incoming = [
                values for x in call.incoming.values() if (values := _values(x)) is not None
            ]
            if not all(np.isfinite(values).all() for values in incoming):
                continue
            culprit = replace(call.site.culprit, direction="backward")
            site = replace(call.site, culprit=culprit, order=order)
            if culprit.op == "cast" and not site.layer and call.operands:
                site.layer = call.operands[0].history.layer  # it makes that output's gradient
            operands = [*call.operands, *call.infinite_results]
            operands += [Operand.of(values, History()) for values in incoming]
            for index, actual in call.outgoing.items():
                tensors = actual, own.get(index), chain.get(index)
                result = _result(site, operands, self._orders.dtype, *tensors)
                if result and (fault := result.backward()):
                    self._faults[id(fault)] = fault

    def write(self) -> None:
        self._has_written, file = True, Path(self._orders.folder, f"rank{dist.get_rank()}")
        file.write_bytes(codec.encode(self._best(_names(list(self._layers())))))

    def _best(self, names: dict[int, str]) -> RankAudit:
        faults = [
            fault
            for fault in self._faults.values()
            if not fault.is_harmless
            if (fault.culprit.direction == "update") == self._orders.is_update
            if not (self._orders.is_pinned and _is_forward_rounding(fault.culprit))
            if fault.culprit.is_amp or not self._orders.is_finite
            if self._orders.is_finite or fault.spoils_loss or not fault.is_finite
        ]
        layers = [
            LayerError(names[layer], *errors)
            for layer, errors in self._errors.items()
            if layer in names
        ]
        if not faults:
            return RankAudit(layers)
        fault = min(faults, key=lambda fault: (fault.reach, fault.order))
        culprit = replace(fault.culprit, layer=names.get(fault.layer, ""))
        return RankAudit(layers, culprit, (int(fault.reach), fault.order))


def _is_forward_rounding(culprit: Culprit) -> bool:
    return (culprit.direction, culprit.kind) == ("forward", "precision")


def _result(site: Fault, operands: list[Operand], half: str, *tensors: Tensor) -> Result | None:
    """`tensors` are the actual result and its two fp32 versions. `half` is the run's precision."""
    if not _is_placed_like(*tensors):
        return None
    actual, own, chain = map(_values, tensors)
    if actual is None or not actual.size or not actual.shape == np.shape(own) == np.shape(chain):
        return None
    # At O1, a half op's gradient is cast back to the dtype of its fp32 input.
    dtype = half if site.culprit.direction == "backward" else dtype_name(tensors[0])
    site = replace(site, culprit=replace(site.culprit, dtype=dtype))
    return Result(site, operands, actual, own, chain, half)


def _site(op: str, step: int, order: int) -> Fault:
    """Read the innermost layer and the user's innermost line from the stack."""
    culprit, layer = Culprit("precision", op, step=step, rank=dist.get_rank()), 0
    for frame, number in traceback.walk_stack(inspect.currentframe()):
        module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        is_library = module.startswith(("ampcheck.", "paddle.")) or file.startswith(_LIBRARIES)
        if not culprit.line and (not is_library or module.startswith("ampcheck.models.")):
            culprit = replace(culprit, line=f"{os.path.basename(file)}:{number}")
        if module.startswith(_UPDATING):
            culprit = replace(culprit, direction="update")
        if not layer and frame.f_code.co_name in ("forward", "__call__"):
            owner = frame.f_locals.get("self")
            if isinstance(owner, paddle.nn.Layer):
                culprit, layer = replace(culprit, layer_class=type(owner).__name__), id(owner)
    return Fault(culprit, order, layer)


def _names(layers: list[Layer]) -> dict[int, str]:
    """Name each layer by its id, as its outermost network does, without any wrapper."""
    layers = [layer for layer in layers if not isinstance(layer, NETWORK_WRAPPERS)]
    inner = {id(child) for layer in layers for child in layer.children()}
    return {
        id(layer): name
        for root in layers
        if id(root) not in inner
        for name, layer in root.named_sublayers(include_self=True)
    }


def _watchable(value: Nested) -> Nested:
    """Copy an input, so that a hook sees this op's gradient before others are added to it."""
    if not is_float(value) or value.stop_gradient:
        return value
    return _inherit(value.clone(), value)


def _mapped(change: Callable[[Nested], Nested], value: Nested) -> Nested:
    if type(value) in (list, tuple):
        return type(value)(_mapped(change, item) for item in value)
    if type(value) is dict:
        return {name: _mapped(change, item) for name, item in value.items()}
    return change(value)


def _floats(value: Nested) -> list[Tensor]:
    found: list[Tensor] = []
    _mapped(lambda item: found.append(item) if is_float(item) else None, value)
    return found


def _values(tensor: Tensor) -> PaddleObject:
    part = local_part(tensor)
    return None if part is None or not part.is_dense() else np.atleast_1d(widened(part.numpy()))


def _hash(tensor: Tensor) -> int:
    """A distributed tensor gets none, since a reshard changes its part and not its value."""
    values = None if tensor.is_dist() else _values(tensor)
    return 0 if values is None else hash(values.tobytes())


def _is_placed_like(*tensors: Tensor) -> bool:
    if any(tensor is None for tensor in tensors):
        return False
    return len({str(tensor.placements) if tensor.is_dist() else "" for tensor in tensors}) == 1
