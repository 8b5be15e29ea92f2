"""Applies a `Change` to a running script, and notes the edits that would do the same.

These wrappers lie outside the watcher's, so the checks see what an edited script would do.
"""

import contextlib
import fnmatch
import inspect
import json
import math
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import paddle
import paddle.distributed as dist
from paddle import nn

from ampcheck import codec
from ampcheck.paddle_internals.amp import amp_state, wrap_auto_cast, wrap_decorate
from ampcheck.paddle_internals.fleet import pipeline_layer
from ampcheck.paddle_internals.optimizers import inner_optimizer
from ampcheck.paddle_types import Layer, Optimizer, PaddleObject, Tensor
from ampcheck.record.products import Product, watching_products
from ampcheck.record.recorder import dtype_name, is_float
from ampcheck.running.op_audit import NETWORK_WRAPPERS
from ampcheck.scripts.added_scaler import AddedScaler
from ampcheck.scripts.changes import BETWEEN_HELPERS, HELPERS, REPORT, Change, ChangeReport
from ampcheck.scripts.networks import holds_any, parameters_of
from ampcheck.scripts.orders import ScriptOrders
from ampcheck.scripts.wrapping import callers, users_line, wrap, wrapped

_PASTED: dict[str, PaddleObject] = {}
exec("\n".join(HELPERS.values()), _PASTED)
_PASSING_ON = ("paddle.amp.", "paddle.base.", "paddle.utils.")
"""These modules lie between a call of AMP and its wrapper."""
_IN_MODEL = "In the amp_configs of Model.prepare"
_MODEL_KEYS = ("level", "custom_black_list", "custom_white_list", "init_loss_scaling")


class Overrides:
    """A method that takes `call` replaces a function of Paddle's. `call` is that function."""

    def __init__(self, change: Change, orders: ScriptOrders) -> None:
        self._change, self._report = change, ChangeReport()
        self._file = Path(orders.scratch, REPORT.format(rank=dist.get_rank()))
        self._reports = not orders.is_rerun
        self._optimizers: list[Optimizer] = []
        self._fp32_layers: dict[Layer, list[Layer]] = {}
        """Each outermost layer that has been seen, with those of its layers that stay in fp32."""
        self._decorated: set[Layer | Optimizer] = set()
        """The networks and optimizers that the script itself has given to decorate at O2."""
        self._lists: dict[str, set[object]] = {}
        """The black and white lists that the script has given at each place."""
        self._completed: set[tuple[Layer, Optimizer]] = set()
        self._running = ""
        self._casts = self._is_own_call = False
        self._added_scaler = AddedScaler(self._optimizers)

    def install(self, until_exit: contextlib.ExitStack) -> None:
        wrap_auto_cast(lambda call: wrapped(self._auto_cast, call))
        wrap_decorate(lambda call: wrapped(self._decorate, call))
        wrap(paddle.amp.AmpScaler, "__init__", self._new_scaler)
        wrap(paddle.DataParallel, "__init__", self._new_data_parallel)
        wrap(nn.Layer, "__call__", self._forward)
        wrap(pipeline_layer(), "forward", self._forward)  # fleet never uses its __call__
        wrap(paddle.Tensor, "backward", self._backward)
        # AdamW does not call its base class's __init__.
        paddle.optimizer.Optimizer.__new__ = staticmethod(self._new_optimizer)
        if self._change.completes_amp and self._change.dtype == "float16":
            self._added_scaler.install()
        if self._reports:
            until_exit.enter_context(watching_products(self._count))
            for method in ("__matmul__", "matmul"):
                wrap(paddle.Tensor, method, self._matmul)

    def _auto_cast(
        self, call: PaddleObject, /, *arguments: PaddleObject, **options: PaddleObject
    ) -> PaddleObject:
        change, bound = self._change, _bind(call, arguments, options)
        given = bound.arguments
        if self._is_own_call or self._running == "backward":  # recompute restores the AMP state
            return call(*arguments, **options)
        if given["enable"] and given["level"].upper() != "O0":
            self._casts = True
            self._report.level = self._report.level or given["level"].upper()
            self._report.dtype = self._report.dtype or str(given["dtype"]).lower().split(".")[-1]
            black, white = (set(given[f"custom_{kind}_list"] or ()) for kind in ("black", "white"))
            forced: dict[str, PaddleObject] = {"level": change.level, "dtype": change.dtype}
            if added := set(change.black_list):
                forced["custom_black_list"] = sorted(black | added)
            if white & added:
                forced["custom_white_list"] = sorted(white - added)
            place = self._force("auto_cast", given, forced)
            (lists := self._lists.setdefault(place, set())).add(
                (frozenset(black), frozenset(white))
            )
            if added and len(lists) > 1:
                self._report.note_varying_lists(place, change.black_list)
        elif change.dtype == "float16":  # any other dtype would switch the scaler off
            given["dtype"] = change.dtype
        return call(*bound.args, **bound.kwargs)

    def _decorate(
        self, call: PaddleObject, /, *arguments: PaddleObject, **options: PaddleObject
    ) -> PaddleObject:
        if self._is_own_call:
            return call(*arguments, **options)
        change, bound = self._change, _bind(call, arguments, options)
        given, networks = bound.arguments, _as_list(bound.arguments["models"])
        if given["level"] == "O2":
            self._decorated.update(networks, map(inner_optimizer, _as_list(given["optimizers"])))
        forced = {"level": change.level, "dtype": change.dtype, "master_grad": change.master_grad}
        forced["master_weight"] = change.master_weight and given["optimizers"] is not None
        place = self._force("decorate", given, forced)
        if kept := [layer for network in networks for layer in self._keep_in_fp32(network)]:
            own = _as_list(given["excluded_layers"])
            given["excluded_layers"] = [*own, *kept]
            code = "fp32_layers," + "  # and those that it has now" * bool(own)
            self._note_argument(place, "excluded_layers", code)
        return call(*bound.args, **bound.kwargs)

    def _new_scaler(
        self, call: PaddleObject, /, *arguments: PaddleObject, **options: PaddleObject
    ) -> None:
        change, bound = self._change, _bind(call, arguments, options)
        if not self._added_scaler.is_busy:
            self._report.loss_scale = float(bound.arguments["init_loss_scaling"])
        forced = {"init_loss_scaling": change.loss_scale, "enable": change.dtype == "float16"}
        self._force("GradScaler", bound.arguments, forced)
        call(*bound.args, **bound.kwargs)

    def _new_optimizer(
        self, kind: PaddleObject, *_: PaddleObject, **__: PaddleObject
    ) -> PaddleObject:
        self._optimizers.append(optimizer := object.__new__(kind))
        return optimizer

    def _new_data_parallel(
        self,
        call: PaddleObject,
        wrapper: Layer,
        layers: Layer,
        *rest: PaddleObject,
        **options: PaddleObject,
    ) -> None:
        self._prepare(layers)  # DataParallel groups the weights by the dtype that they have now
        call(wrapper, layers, *rest, **options)

    def _forward(
        self, call: PaddleObject, layer: Layer, /, *arguments: PaddleObject, **options: PaddleObject
    ) -> PaddleObject:
        if self._running or not paddle.in_dynamic_mode():
            return call(layer, *arguments, **options)
        network = next(layer.children()) if isinstance(layer, NETWORK_WRAPPERS) else layer
        self._prepare(network)
        with self._within("forward"):
            if not self._needs_auto_cast(network):
                return call(layer, *arguments, **options)
            if paddle.is_grad_enabled() and not self._casts:
                self._report.bypassed = self._report.bypassed or _method_around(layer)
            with self._own_call():
                auto_cast = paddle.amp.auto_cast(level=self._change.level, dtype=self._change.dtype)
            with auto_cast:
                return _PASTED["to_fp32"](call(layer, *arguments, **options))

    def _backward(
        self, call: PaddleObject, /, *arguments: PaddleObject, **options: PaddleObject
    ) -> PaddleObject:
        with self._within("backward"):
            return call(*arguments, **options)

    def _needs_auto_cast(self, network: Layer) -> bool:
        """What a script with AMP leaves outside auto_cast stays there, if its weights are fp32."""
        if not self._change.completes_amp or amp_state()[0] != "O0":
            return False
        has_new_dtype = self._change.level == "O2" and network not in self._decorated
        return bool(network.parameters()) and (has_new_dtype or not self._casts)

    def _prepare(self, network: Layer) -> None:
        """Make the changes for which the script has no call of decorate."""
        change = self._change
        self._keep_in_fp32(network)
        adds_o2 = change.completes_amp and change.level == "O2"
        if not (adds_o2 or change.master_weight) or not network.parameters():
            return
        inner = map(inner_optimizer, self._optimizers)
        for optimizer in (None, *(o for o in inner if holds_any(network, parameters_of(o)))):
            if (network, optimizer) not in self._completed:
                self._completed.add((network, optimizer))
                with self._own_call():  # with an empty layer, decorate only adds master weights
                    cast = network if adds_o2 else nn.Layer()
                    paddle.amp.decorate(cast, optimizer, "O2", change.dtype or "float16")
                if optimizer and optimizer not in self._decorated:
                    self._note_master_weights(optimizer)

    def _note_master_weights(self, optimizer: Optimizer) -> None:
        """Some optimizers, such as RMSProp, get master weights only from decorate."""
        if "multi_precision" in inspect.signature(type(optimizer).__init__).parameters:
            self._report.add_edit("In the call that makes the optimizer", "multi_precision=True,")
        else:
            name, place = _once_built(optimizer, "optimizer")
            dtype = self._change.dtype or self._report.dtype or "float16"
            line = f'paddle.amp.decorate(paddle.nn.Layer(), {name}, "O2", "{dtype}")'
            self._report.add_edit(place, f"{line}  # adds master weights")

    def _keep_in_fp32(self, network: Layer) -> list[Layer]:
        """Change the network's layers once, and return those whose weights stay in fp32."""
        if network in self._fp32_layers:
            return self._fp32_layers[network]
        change = self._change
        whole, code = _patterns(network, change.fp32_layers), _patterns(network, change.fp32_code)
        self._fp32_layers[network] = _PASTED["keep_in_fp32"](network, whole)
        if whole:
            sign = "+=" if sum(map(bool, self._fp32_layers.values())) > 1 else "="
            line = f"fp32_layers {sign} keep_in_fp32({{}}, {json.dumps(whole)})"
            self._note_line(network, line, "keep_in_fp32")
        if code:
            _PASTED["keep_own_code_in_fp32"](network, code)
            line = f"keep_own_code_in_fp32({{}}, {json.dumps(code)})"
            self._note_line(network, line, "return_fp32", "keep_own_code_in_fp32")
        if network.parameters():
            self._report.networks.add(type(network).__name__)
            if change.fp32_outputs:
                _PASTED["return_fp32"](network)
                self._note_line(network, "return_fp32({})", "return_fp32")
        return self._fp32_layers[network]

    def _note_line(self, network: Layer, line: str, *helpers: str) -> None:
        """Note a line that changes the network, whose variable goes in place of its {}."""
        name, place = _once_built(network, "network")
        for helper in ("to_fp32", *helpers):
            self._report.add_edit("At the top of the script", HELPERS[helper], BETWEEN_HELPERS)
        self._report.add_edit(f"{place}, and before any decorate", line.replace("{}", name, 1))

    def _force(
        self, function: str, given: dict[str, PaddleObject], forced: dict[str, PaddleObject]
    ) -> str:
        """Set the arguments that are not empty, note the edit, and return its place."""
        changed = {
            name: value
            for name, value in forced.items()
            if (value or value == []) and value != given[name]
        }
        given.update(changed)
        place = _place_of(function)
        for name, value in changed.items():
            self._note_argument(place, name, f"{value!r},".replace("'", '"'))
        return place

    def _note_argument(self, place: str, name: str, code: str) -> None:
        if place == _IN_MODEL and name not in _MODEL_KEYS:
            self._report.unsettable = name
        self._report.add_edit(
            place, f'"{name}": {code}' if place == _IN_MODEL else f"{name}={code}"
        )

    def _matmul(
        self, call: PaddleObject, x: Tensor, /, *arguments: PaddleObject, **options: PaddleObject
    ) -> PaddleObject:
        """Count a tensor's own method, which reaches the op from C++ in newer versions."""
        before, result = self._report.all_work, call(x, *arguments, **options)
        if self._report.all_work == before and is_float(result):
            self._count(Product("matmul", result, True, math.prod(result.shape) * x.shape[-1]))
        return result

    def _count(self, product: Product) -> None:
        if self._running != "backward" and paddle.is_grad_enabled():
            report = self._report
            report.all_work += product.work
            if dtype_name(product.result) in ("fp16", "bf16"):
                report.half_work[product.op] = report.half_work.get(product.op, 0) + product.work

    @contextlib.contextmanager
    def _within(self, what: str) -> Iterator[None]:
        """Save the report after each pass, since the script may crash or be stopped at any time."""
        outer, self._running = self._running, self._running or what
        try:
            yield
        finally:
            self._running = outer
            if self._reports:
                self._file.write_bytes(codec.encode(self._report))

    def _own_call(self) -> contextlib.AbstractContextManager[object]:
        return mock.patch.object(self, "_is_own_call", True)


def _bind(
    call: PaddleObject, arguments: tuple[PaddleObject, ...], options: dict[str, PaddleObject]
) -> inspect.BoundArguments:
    bound = inspect.signature(call).bind(*arguments, **options)
    bound.apply_defaults()
    return bound


def _as_list(value: PaddleObject) -> list[PaddleObject]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _patterns(network: Layer, wanted: tuple[str, ...]) -> list[str]:
    """Return the patterns, if any matches a layer. The network's class stands for its empty name.

    The others may match on another stage of a pipeline, and one line must serve all stages.
    """
    patterns = ["" if name == type(network).__name__ else name for name in wanted]
    names = [name for name, _ in network.named_sublayers(include_self=True)]
    return patterns * any(fnmatch.fnmatchcase(name, p) for p in patterns for name in names)


def _place_of(function: str) -> str:
    """Return where this call's arguments are written, which may be inside a library."""
    modules = ((str(frame.f_globals.get("__name__")), frame) for frame in callers())
    module, frame = next(pair for pair in modules if not pair[0].startswith(_PASSING_ON))
    if module == "paddle.hapi.model":
        return _IN_MODEL
    own, line = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}", users_line()
    if line and own != line:
        return f"In the call of {function} at {own} in {module}, which {line} leads to"
    return f"In the call of {function}" + f" at {line}" * bool(line)


def _method_around(layer: Layer) -> str:
    """Return the running method, if any, of a layer that contains this one and is not fleet's."""
    for frame in callers():
        if str(frame.f_globals.get("__name__")).startswith("paddle.distributed."):
            continue
        if isinstance(owner := frame.f_locals.get("self"), nn.Layer) and layer in owner.sublayers():
            return f"{type(owner).__name__}.{frame.f_code.co_name}"
    return ""


def _once_built(value: Layer | Optimizer, default: str) -> tuple[str, str]:
    """Return the variable that holds `value`, and the place for a line that changes it."""
    kind = type(value).__name__
    if name := _variable_of(value):
        return name, f"Once {name}, the {kind}, is built"
    return default, f"Once the {kind} itself, not a wrapper of it, is in a variable `{default}`"


def _variable_of(wanted: Layer | Optimizer) -> str:
    """Return the name under which the script's outermost code knows this object, or ""."""
    scopes = [
        frame.f_locals
        for frame in reversed(callers())
        if not str(frame.f_globals.get("__name__")).startswith("paddle.")
    ]
    for owner in [scope.get("self") for scope in scopes]:  # as in a trainer's self.model
        scopes.append({f"self.{k}": v for k, v in getattr(owner, "__dict__", {}).items()})
    names = (name for scope in scopes for name, value in scope.items() if value is wanted)
    return next(names, "")
