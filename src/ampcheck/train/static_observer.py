"""Records a static graph, which runs no hooks, by adding ops that copy values out of it.

The ops are added after Paddle's AMP, partition, reshard and gradient merge passes, so that they do
not affect those passes, and just before the values lose their placements.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.auto_parallel.api import dtensor_from_local
from paddle.distributed.auto_parallel.static.pir_pass import RemovePasses

from ampcheck.paddle_internals.ops import operation
from ampcheck.paddle_internals.static import (
    fetch_value,
    loss_name,
    training_programs,
    wrapped_dist_to_dense,
)
from ampcheck.paddle_types import (
    Array,
    DistModel,
    Function,
    Layer,
    Nested,
    Operation,
    PaddleObject,
    Program,
    Strategy,
    Tensor,
    Value,
)
from ampcheck.record.halves import from_bfloat16_bits
from ampcheck.record.hyperparameters import Amp, ScalerSettings
from ampcheck.record.layers import FUSED_NORMS
from ampcheck.record.layout import Layout
from ampcheck.record.observer import STEPS_CHECKED_FOR_CLEARING
from ampcheck.record.recorder import DTYPE_NAMES, Recorder, note_overflow, whole_norm
from ampcheck.record.trace import RankTrace, Setup
from ampcheck.train.static_overflow import OverflowPlanter
from ampcheck.train.static_values import (
    BACKWARD,
    OPTIMIZE,
    Variable,
    dtype_of,
    join_job,
    lineage,
    operand,
    placements_of,
    read,
    stored_source,
)

_KINDS = {
    "matmul": ((nn.Linear, nn.Conv2D, nn.Conv3D), r"matmul|linear_v2|(depthwise_)?conv[23]d"),
    "softmax": ((nn.Softmax,), "softmax"),
    "activation": ((nn.Silu, nn.GELU), "silu|gelu"),
}
_UNLISTED = ("pd_op.conv3d", "pd_op.depthwise_conv2d", "pd_op.depthwise_conv3d")
"""These ops are on none of AMP's lists, so an fp32 input keeps them in fp32."""
_LAYER_MARK = "ampcheck_layer"
_SLICE = "slice@"
"""Paddle's prefix for the slice of a parameter that a rank updates under tensor fusion."""
_UPDATES = ("pd_op.adamw_", "pd_op.adam_", "pd_op.sgd_", "pd_op.momentum_")
_STATE_INPUTS = {
    "weight": "param",
    "master": "master_param",
    "moment1": "moment1",
    "moment2": "moment2",
    "velocity": "velocity",
}


@dataclass
class _WatchedParameter:
    """One parameter that this rank holds."""

    state: dict[str, Variable]
    captured: dict[str, Variable] = field(default_factory=dict)
    """By role: "raw", "gradient", "micro" with gradient merge, "skip" with loss scaling."""
    merged: Variable | None = None
    powers: dict[str, Variable] = field(default_factory=dict)
    """Adam's powers of beta, which tell how many updates came before the first recorded one."""


class StaticObserver:
    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        setup: Setup,
        seen: RankTrace,
        recorder: Recorder,
        ranks: int,
    ) -> None:
        self.setup, self.seen, self.recorder, self._ranks = setup, seen, recorder, ranks
        self.planter: OverflowPlanter | None = None
        self.micro_batches, self.hides_micro_batches = 1, False
        self.names = {parameter.name: name for name, parameter in parameters.items()}
        """The model's name for each parameter of the program."""
        self._watched: dict[str, _WatchedParameter] = {}
        self._scale: str | None = None
        self._edits: list[Callable[[], None]] = []

    @contextlib.contextmanager
    def watching_compilation(
        self, layers: Mapping[str, Layer], is_exempt: Callable[[str], bool]
    ) -> Iterator[None]:
        """Add the copying ops during compilation, by wrapping two of Paddle's passes.

        `is_exempt` names the layers whose dtype is not to be judged.
        """
        remove = RemovePasses.apply_all
        pending = []

        def note_and_remove(
            program: Program, startup: Program, pairs: list[tuple[Value, Value]]
        ) -> None:
            pending.append((program, pairs))
            remove(program, startup, pairs)

        def capture_and_make_dense(make_dense: Function, program: Program) -> None:
            if pending:  # or else it is the startup program
                self._plan_edits(program, *pending.pop())
            make_dense(program)
            while self._edits:
                with paddle.static.program_guard(program):
                    self._edits.pop(0)()

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(RemovePasses, "apply_all", note_and_remove))
            wrapper = functools.partial(functools.partial, capture_and_make_dense)
            stack.enter_context(wrapped_dist_to_dense(wrapper))
            for name, layer in layers.items():
                label = functools.partial(self._label_layer, name, is_exempt(name))
                stack.callback(layer.register_forward_post_hook(label).remove)
            yield

    def attach(self, program: DistModel) -> None:
        """Read the dtypes off the programs that will run, and fetch the micro-batch gradients."""
        for job in training_programs(program):
            for op in job.global_block().ops:
                if op.has_attr(_LAYER_MARK):
                    kind, name = op.str_attr(_LAYER_MARK).split(" ", 1)
                    self.seen.computed.append((0, kind, name, dtype_of(op.result(0))))
                output = op.str_attr("output_name") if op.has_attr("output_name") else ""
                if output.startswith("ampcheck.micro."):
                    fetch_value(program, op.operand_source(0), output)

    def scale(self) -> float:
        return float(read(self._scale).item()) if self._scale else 1.0

    def record_amp(self, amp: Strategy) -> None:
        if amp.enable:
            self.setup.amp = Amp(DTYPE_NAMES[amp.dtype], amp.level.upper(), amp.use_master_grad)
        if amp.enable and amp.dtype == "float16":
            self.setup.scaler = ScalerSettings(
                amp.init_loss_scaling, amp.use_dynamic_loss_scaling, amp.incr_every_n_steps,
                amp.incr_ratio, amp.decr_every_n_nan_or_inf, amp.decr_ratio,
            )  # fmt: skip

    def record_state(
        self,
        step: int,
        names: Collection[str] = (),
        roles: Collection[str] = (),
        with_powers: bool = False,
    ) -> None:
        """Without `names` or `roles`, record all of them."""
        for name in names or self._watched:
            watched = self._watched[name]
            for role, variable in (watched.state | (watched.powers if with_powers else {})).items():
                if not roles or role in roles:
                    self._record(role, name, step, variable, variable.read())

    def weights(self) -> dict[str, Tensor]:
        """Return copies of this rank's parts of the weights."""
        variables = {name: watched.state["weight"] for name, watched in self._watched.items()}
        return {name: paddle.to_tensor(variable.read()) for name, variable in variables.items()}

    def loss_layout(self, model: DistModel) -> Layout:
        name = loss_name(model)
        return Variable.like(model.dist_main_program().get_output_value_by_name(name), name).layout

    def partial_norms(self) -> Iterator[tuple[str, float]]:
        """Yield the norm of each sampled gradient that is a partial sum. The ranks communicate."""
        for name, watched in self._watched.items():
            raw = watched.captured.get("raw")
            if raw and self.recorder.samples(raw) and any(p.is_partial() for p in raw.placements):
                part = paddle.to_tensor(raw.read()).astype("float32")
                yield name, whole_norm(dtensor_from_local(part, raw.mesh, raw.placements))

    def after_step(self, step: int, fetched: dict[str, Array], records: bool) -> None:
        count, raws = self.micro_batches, []
        updated = {name: watched for name, watched in self._watched.items() if watched.captured}
        # Under tensor fusion a rank updates only some of the parameters that it holds.
        received = {
            n: w.captured["gradient"].read() for n, w in updated.items() if "gradient" in w.captured
        }
        skips = [w.captured["skip"].read().item() for w in updated.values() if "skip" in w.captured]
        # SGD cannot skip: after an overflow it is given gradients of zero.
        is_given_zeros = bool(self._scale) and not any(part.any() for part in received.values())
        stepped = not (all(skips) if skips else is_given_zeros)
        checks_clearing = step < STEPS_CHECKED_FOR_CLEARING or not stepped
        for name, watched in updated.items():
            captured = watched.captured
            raw = captured["raw"].read()
            raws.append(raw)
            if watched.merged and checks_clearing and watched.merged.read().any():
                self.seen.uncleared.append((step, name))
            if not records:
                continue
            self._record("raw", name, step, captured["raw"], _divided(raw, count))
            if stepped and name in received:
                self._record("gradient", name, step, captured["gradient"], received[name])
            if micro := captured.get("micro"):
                parts = _divided(fetched[micro.name], count).reshape(count, *raw.shape)
                for index, part in enumerate(parts):
                    self._record(f"micro{index}", name, step, micro, part)
        note_overflow(self.seen, step, raws, self._ranks)
        self.seen.stepped.append(stepped)

    def _record(self, role: str, name: str, step: int, like: Variable, values: Array) -> None:
        self.recorder.add_array(role, name, step, values, like.layout, like.shape)

    def _label_layer(
        self, name: str, is_exempt: bool, layer: Layer, inputs: Nested, output: Nested
    ) -> None:
        """Label the layer's main op as it is traced. A bias or a reshard may follow that op."""
        if not isinstance(output, paddle.pir.Value):
            return
        results = [output, *([] if layer.sublayers() else _fused_norms(inputs, output))]
        if any(value.is_dist() and not placements_of(value)[0].is_shard() for value in results):
            self.seen.probes.whole_batch.append(name)
        for kind, (types, pattern) in _KINDS.items():
            if isinstance(layer, types) and not is_exempt:
                for op in filter(None, (value.get_defining_op() for value in lineage(output))):
                    if re.fullmatch(rf"pd_op\.({pattern})", op.name()):
                        label = "product" if op.name() in _UNLISTED else kind
                        op.set_str_attr(_LAYER_MARK, f"{label} {name}")
                        break

    def _plan_edits(
        self, program: Program, original: Program, pairs: list[tuple[Value, Value]]
    ) -> None:
        """`program` is a copy of `original`, whose parameters and gradients are the `pairs`."""
        ops = program.global_block().ops
        copies = {old.id(): new for old, new in zip(original.global_block().ops, ops, strict=True)}
        gradients = {
            parameter.name: copies[old.get_defining_op().id()].result(old.index())
            for parameter, old in pairs
            if old is not None
        }
        self._watch_updates(ops)
        self._watch_backward(program.global_block(), gradients)
        if (planter := self.planter) and planter.steps:
            for key, gradient in gradients.items():
                variable = planter.declare(self.names[key], gradient)
                self._edits.append(functools.partial(planter.insert, variable, gradient))

    def _watch_updates(self, ops: list[Operation]) -> None:
        # The fixes of SGD's bugs update a master weight with an op of its own, by its name here.
        of_masters: dict[str, Operation] = {}
        for op in ops:
            if op.name() == "builtin.parameter":
                if name := self.names.get(op.str_attr("parameter_name")):
                    self._watched[name] = _WatchedParameter({"weight": stored_source(op.result(0))})
            elif op.name() == "pd_op.check_finite_and_unscale_":
                self._scale = stored_source(operand(op, "scale")).name
            elif op.name() in _UPDATES:
                inputs = {role: operand(op, key) for role, key in _STATE_INPUTS.items()}
                state = {r: stored_source(v) for r, v in inputs.items() if v is not None}
                if not (name := self.names.get(state["weight"].name.removeprefix(_SLICE))):
                    of_masters[state["weight"].name] = op
                    continue
                self._watched[name].state = state | self._watched[name].state
                self.setup.state_roles = [r for r in state if r not in ("weight", "master")]
                for key in ("beta1_pow", "beta2_pow"):
                    if (power := operand(op, key)) is not None:
                        self._watched[name].powers[f"{key}_acc"] = stored_source(power)
                is_master_grad = "master" in state and self.setup.amp and self.setup.amp.master_grad
                update = of_masters.get(state["master"].name, op) if is_master_grad else op
                self._capture("gradient", name, operand(update, "grad"), update, OPTIMIZE)
                if (skip := operand(op, "skip_update")) is not None:
                    self._capture("skip", name, skip, op, OPTIMIZE)

    def _watch_backward(self, block: PaddleObject, gradients: dict[str, Value]) -> None:
        ops, merged = block.ops, block.kwargs()
        places = {op.id(): place for place, op in enumerate(ops)}
        complete = gradients | _master_gradients(ops, gradients)
        for key in gradients:
            name, total = self.names[key], merged.get(f"{key}@GRAD@MERGE")
            if total is None:
                value = complete[key]
                source = value.get_defining_op()
                self._capture("raw", name, value, ops[places[source.id()] + 1], source.op_role)
            else:
                self._watched[name].merged = Variable.like(total, f"{key}@GRAD@MERGE")
                adds = [op for op in total.all_used_ops() if op.has_attr("grad_merge_add")]
                # The gradients of a tied weight's copy are summed with the original's already.
                is_copy = name in self.seen.probes.copies
                for add in [] if self.hides_micro_batches or is_copy else adds:
                    self._capture("micro", name, add.operand_source(1), add, BACKWARD)
                # An overlapped reduction belongs to the update, but stands among the backward ops.
                first = min(
                    places[op.id()] for op in total.all_used_ops() if op.op_role == OPTIMIZE
                )
                self._capture("raw", name, total, ops[first], OPTIMIZE)

    def _capture(self, role: str, name: str, value: Value, before: Operation, phase: int) -> None:
        variable = self._watched[name].captured[role] = Variable.like(
            value, f"ampcheck.{role}.{name}"
        )
        # A value that is not persistable is kept separately for each micro-batch.
        edit = functools.partial(_copy, value, variable.name, before, phase, role != "micro")
        self._edits.append(edit)


def _fused_norms(inputs: Nested, output: Value) -> Iterator[Value]:
    """Yield the results of the fused norms that lie between a layer's inputs and its output."""
    for value in lineage(output):
        if any(isinstance(x, paddle.pir.Value) and value.is_same(x) for x in inputs):
            return
        if (op := value.get_defining_op()) and op.name().removeprefix("pd_op.") in FUSED_NORMS:
            yield value


def _master_gradients(ops: list[Operation], gradients: dict[str, Value]) -> dict[str, Value]:
    """Return each gradient after its cast to fp32. A reshard may come before the cast."""
    masters = {}
    for cast in (op.result(0) for op in ops if op.has_attr("master_grad_cast")):
        keys = (key for v in lineage(cast) for key, g in gradients.items() if g.is_same(v))
        masters[next(keys, "")] = cast
    return masters


def _copy(value: Value, name: str, before: Operation, phase: int, persistable: bool) -> None:
    """Insert an op that copies the value, as unscaling, averaging and clearing work in place."""
    paddle.pir.set_insertion_point(before)
    copy = operation("assign")(value)
    copy.persistable = persistable
    operation("set_persistable_value")(copy, name)
    for op in (copy.get_defining_op(), *copy.all_used_ops()):
        join_job(op, phase, before)


def _divided(values: Array, count: int) -> Array:
    """Average what gradient merge has summed. Dividing by a power of two is exact."""
    if count == 1:
        return values
    if values.dtype == np.uint16:
        return ((from_bfloat16_bits(values) / count).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(np.float32) / count
