"""Applies a `Change` to a running script, and notes the edits that would do the same.

These wrappers lie outside the watcher's, so the checks see what an edited script would do.
"""

import contextlib
import inspect
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import nn

from ampcheck import codec
from ampcheck.paddle_internals.amp import amp_state, wrap_auto_cast, wrap_decorate
from ampcheck.paddle_internals.optimizers import inner_optimizer
from ampcheck.record.products import Product, watching_products
from ampcheck.record.recorder import dtype_name, is_float
from ampcheck.scripts.added_scaler import AddedScaler
from ampcheck.scripts.changes import KEEP_IN_FP32, REPORT, Change, ChangeReport
from ampcheck.scripts.networks import holds_any, parameters_of
from ampcheck.scripts.orders import ScriptOrders
from ampcheck.scripts.wrapping import callers, users_line, wrap, wrapped

_PASTED: dict[str, Any] = {}
exec(KEEP_IN_FP32, _PASTED)


class Overrides:
    """A method that takes `call` replaces a function of Paddle's. `call` is that function."""

    def __init__(self, change: Change, orders: ScriptOrders) -> None:
        self._change, self._report = change, ChangeReport()
        self._file = Path(orders.scratch, REPORT.format(rank=dist.get_rank()))
        self._reports = not orders.is_rerun
        self._optimizers: list[Any] = []
        self._fp32_layers: dict[Any, list[Any]] = {}
        """Each outermost layer that has been seen, with those of its layers that stay in fp32."""
        self._decorated: set[Any] = set()
        """The networks that the script itself has given to decorate at O2."""
        self._completed: set[tuple[Any, Any]] = set()
        self._running = ""
        self._casts = self._is_own_call = False
        self._added_scaler = AddedScaler(self._optimizers)

    def install(self, until_exit: contextlib.ExitStack) -> None:
        wrap_auto_cast(lambda call: wrapped(self._auto_cast, call))
        wrap_decorate(lambda call: wrapped(self._decorate, call))
        wrap(paddle.amp.AmpScaler, "__init__", self._new_scaler)
        wrap(paddle.DataParallel, "__init__", self._new_data_parallel)
        wrap(nn.Layer, "__call__", self._forward)
        wrap(paddle.Tensor, "backward", self._backward)
        # AdamW does not call its base class's __init__.
        paddle.optimizer.Optimizer.__new__ = staticmethod(self._new_optimizer)
        if self._change.completes_amp and self._change.dtype == "float16":
            self._added_scaler.install()
        if self._reports:
            until_exit.enter_context(watching_products(self._count))
            for method in ("__matmul__", "matmul"):
                wrap(paddle.Tensor, method, self._matmul)

    def _auto_cast(self, call: Any, /, *arguments: Any, **options: Any) -> Any:
        change, bound = self._change, _bind(call, arguments, options)
        given = bound.arguments
        if self._is_own_call or self._running == "backward":  # recompute restores the AMP state
            return call(*arguments, **options)
        if given["enable"] and given["level"].upper() != "O0":
            self._casts = True
            self._report.level = self._report.level or given["level"].upper()
            self._report.dtype = self._report.dtype or str(given["dtype"]).lower().split(".")[-1]
            black, white = (set(given[f"custom_{kind}_list"] or ()) for kind in ("black", "white"))
            forced: dict[str, Any] = {"level": change.level, "dtype": change.dtype}
            if added := set(change.black_list):
                forced["custom_black_list"] = sorted(black | added)
            if white & added:
                forced["custom_white_list"] = sorted(white - added)
            self._force("auto_cast", given, forced)
        elif change.dtype == "float16":  # any other dtype would switch the scaler off
            given["dtype"] = change.dtype
        return call(*bound.args, **bound.kwargs)

    def _decorate(self, call: Any, /, *arguments: Any, **options: Any) -> Any:
        if self._is_own_call:
            return call(*arguments, **options)
        change, bound = self._change, _bind(call, arguments, options)
        given, networks = bound.arguments, _as_list(bound.arguments["models"])
        forced = {"level": change.level, "dtype": change.dtype, "master_grad": change.master_grad}
        forced["master_weight"] = change.master_weight and given["optimizers"] is not None
        place = self._force("decorate", given, forced)
        if kept := [layer for network in networks for layer in self._keep_in_fp32(network)]:
            own = _as_list(given["excluded_layers"])
            given["excluded_layers"] = [*own, *kept]
            line = "excluded_layers=fp32_layers," + "  # and those that it has now" * bool(own)
            self._report.edits[place] = f"{self._report.edits.get(place, '')}\n{line}".strip()
        if given["level"] == "O2":
            self._decorated.update(networks)
        return call(*bound.args, **bound.kwargs)

    def _new_scaler(self, call: Any, /, *arguments: Any, **options: Any) -> None:
        change, bound = self._change, _bind(call, arguments, options)
        if bound.arguments["enable"]:
            self._report.loss_scale = float(bound.arguments["init_loss_scaling"])
        forced = {"init_loss_scaling": change.loss_scale, "enable": change.dtype == "float16"}
        self._force("GradScaler", bound.arguments, forced)
        call(*bound.args, **bound.kwargs)

    def _new_optimizer(self, kind: Any, *_: Any, **__: Any) -> Any:
        self._optimizers.append(optimizer := object.__new__(kind))
        return optimizer

    def _new_data_parallel(
        self, call: Any, wrapper: Any, layers: Any, *rest: Any, **options: Any
    ) -> None:
        self._prepare(layers)  # DataParallel groups the weights by the dtype that they have now
        call(wrapper, layers, *rest, **options)

    def _forward(self, call: Any, layer: Any, /, *arguments: Any, **options: Any) -> Any:
        if self._running or not paddle.in_dynamic_mode():
            return call(layer, *arguments, **options)
        network = next(layer.children()) if isinstance(layer, paddle.DataParallel) else layer
        self._prepare(network)
        with self._within("forward"):
            if not self._needs_auto_cast(network):
                return call(layer, *arguments, **options)
            with self._own_call():
                auto_cast = paddle.amp.auto_cast(level=self._change.level, dtype=self._change.dtype)
            with auto_cast:
                return _PASTED["to_fp32"](call(layer, *arguments, **options))

    def _backward(self, call: Any, /, *arguments: Any, **options: Any) -> Any:
        with self._within("backward"):
            return call(*arguments, **options)

    def _needs_auto_cast(self, network: Any) -> bool:
        """What a script with AMP leaves outside auto_cast stays there, if its weights are fp32."""
        if not self._change.completes_amp or amp_state()[0] != "O0":
            return False
        has_new_dtype = self._change.level == "O2" and network not in self._decorated
        return bool(network.parameters()) and (has_new_dtype or not self._casts)

    def _prepare(self, network: Any) -> None:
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
        if not any("master_weight" in code for code in self._report.edits.values()):
            self._report.edits["In the call that makes the optimizer"] = "multi_precision=True,"

    def _keep_in_fp32(self, network: Any) -> list[Any]:
        if network not in self._fp32_layers:
            kind = type(network).__name__
            if network.parameters():
                self._report.networks.add(kind)
            patterns = ["" if name == kind else name for name in self._change.fp32_layers]
            self._fp32_layers[network] = _PASTED["keep_in_fp32"](network, patterns)
            if self._fp32_layers[network]:
                edits, top = self._report.edits, "At the top of the script"
                name, sign = _variable_of(network), "+=" if top in edits else "="
                edits[top] = KEEP_IN_FP32.rstrip()
                edits[f"Once {name}, the {kind}, is built, and before any decorate"] = (
                    f"fp32_layers {sign} keep_in_fp32({name}, {json.dumps(patterns)})"
                )
        return self._fp32_layers[network]

    def _force(self, function: str, given: dict[str, Any], forced: dict[str, Any]) -> str:
        """Set the arguments that are not empty, note the edit, and return its place."""
        changed = {
            name: value
            for name, value in forced.items()
            if (value or value == []) and value != given[name]
        }
        given.update(changed)
        line = users_line()
        place = f"In the call of {function}" + f" at {line}" * bool(line)
        if changed:
            lines = (f"{name}={value!r},".replace("'", '"') for name, value in changed.items())
            self._report.edits[place] = "\n".join(lines)
        return place

    def _matmul(self, call: Any, x: Any, /, *arguments: Any, **options: Any) -> Any:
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

    @contextlib.contextmanager
    def _own_call(self) -> Iterator[None]:
        self._is_own_call = True
        try:
            yield
        finally:
            self._is_own_call = False


def _bind(call: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> inspect.BoundArguments:
    bound = inspect.signature(call).bind(*arguments, **options)
    bound.apply_defaults()
    return bound


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _variable_of(network: Any) -> str:
    """Return the name under which the script's outermost code knows the network."""
    names = (
        name
        for frame in reversed(callers())
        if not str(frame.f_globals.get("__name__")).startswith("paddle.")
        for name, value in frame.f_locals.items()
        if value is network
    )
    return next(names, "network")
