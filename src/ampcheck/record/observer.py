"""Watches dygraph training through hooks: gradients, optimizer state and the layers' dtypes."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any

from paddle import nn

from ampcheck.models.api import matches
from ampcheck.record.products import watching_products
from ampcheck.record.recorder import dtype_name, is_float, local_part, note_overflow, placement_name

if TYPE_CHECKING:
    from ampcheck.train.dygraph import DygraphTrainer

_MATMUL_LAYERS = (nn.Linear, nn.Conv2D, nn.Conv3D)
_KINDS = {
    "softmax": (nn.Softmax,),
    "activation": (nn.Silu, nn.GELU),
}


def gradient_of(parameter: Any) -> Any:
    main = getattr(parameter, "main_grad", None)
    return parameter._grad_ivar() if main is None else main


class Observer:
    def __init__(self, trainer: "DygraphTrainer") -> None:
        self.trainer, self.recorder, self.seen = trainer, trainer.recorder, trainer.seen
        self.step = self.micro_batch = 0
        self._stepped = False
        self._watching = contextlib.ExitStack()
        self._running: list[tuple[str, Any]] = []
        self._names = {parameter.name: name for name, parameter in trainer.parameters.items()}
        self._watch_optimizer(trainer.inner_optimizer)
        # These hooks come before the sharding stages' own, which release the gradient.
        for name, parameter in trainer.parameters.items():
            if trainer.case.micro_batches > 1 and not parameter.stop_gradient:
                parameter.register_hook(functools.partial(self._record_micro_gradient, name))

    def begin(self, step: int) -> None:
        self.step, self._stepped = step, False
        trainer = self.trainer
        # What goes wrong in the first step can differ from what goes wrong once state has built up.
        if step in (trainer.setup.first_step, trainer.recipe.steps - 1, trainer.spec.watch_step):
            self._watching.enter_context(watching_products(self._see_product))
            for name, layer in trainer.partition.layers.items():
                enter = layer.register_forward_pre_hook(functools.partial(self._enter, name))
                leave = layer.register_forward_post_hook(functools.partial(self._see_layer, name))
                self._watching.callback(enter.remove)
                self._watching.callback(leave.remove)

    def after_backward(self) -> None:
        self.close()
        gradients = []
        records = self.trainer.records(self.step)
        for name, parameter in self.trainer.parameters.items():
            gradient = gradient_of(parameter)
            if (local := local_part(gradient)) is None:
                continue
            gradients.append(
                self.recorder.add("raw", name, self.step, gradient) if records else local.numpy()
            )
        note_overflow(self.seen, self.step, gradients, self.trainer.case.ranks)

    def end(self) -> None:
        self.seen.stepped.append(self._stepped)
        if self.step - self.trainer.setup.first_step < 2 or not self._stepped:
            for name, parameter in self.trainer.parameters.items():
                local = local_part(gradient_of(parameter))
                if local is not None and local.numpy().any():
                    self.seen.uncleared.append((self.step, name))

    def close(self) -> None:
        self._watching.close()

    def record_state(self, step: int) -> None:
        optimizer = self.trainer.inner_optimizer
        for name, parameter in self.trainer.parameters.items():
            if self.recorder.add("weight", name, step, parameter) is None:
                continue
            master = optimizer._master_weights.get(parameter.name)
            self.recorder.add("master", name, step, master, parameter)
            owner = parameter.name if master is None else master.name
            for role in ("moment1", "moment2"):
                moment = optimizer._accumulators.get(role, {}).get(owner)
                self.recorder.add(role, name, step, moment, parameter)

    def _watch_optimizer(self, optimizer: Any) -> None:
        """Here a gradient has been through everything but the update's own kernel."""
        update = optimizer._append_optimize_op

        def record_and_update(block: Any, pair: Any) -> Any:
            parameter, gradient = pair["params"] if isinstance(pair, dict) else pair
            self._stepped = True
            if self.trainer.records(self.step):
                name = self._names[parameter.name]
                self.recorder.add("gradient", name, self.step, gradient, parameter)
            return update(block, pair)

        optimizer._append_optimize_op = record_and_update

    def _record_micro_gradient(self, name: str, gradient: Any) -> None:
        if self.trainer.records(self.step):
            self.recorder.add(f"micro{self.micro_batch}", name, self.step, gradient)

    def _enter(self, name: str, layer: Any, _inputs: Any) -> None:
        self._running.append((name, layer))

    def _see_product(self, product: Any, is_promised: bool) -> None:
        if self._running and is_promised and isinstance(self._running[-1][1], _MATMUL_LAYERS):
            self._note("matmul", self._running[-1][0], product)

    def _note(self, kind: str, name: str, result: Any) -> None:
        entry = (self.step, kind, name, dtype_name(result))
        if entry not in self.seen.computed and not matches(name, self.trainer.model.fp32_layers):
            self.seen.computed.append(entry)

    def _see_layer(self, name: str, layer: Any, inputs: Any, output: Any) -> None:
        self._running.pop()
        output = output[0] if isinstance(output, tuple | list) and output else output
        if not is_float(output):
            return
        if output.is_dist() and not _keeps_batch_split(inputs, output):
            self.seen.probes.setdefault("whole_batch", []).append(name)
        for kind, types in _KINDS.items():
            if isinstance(layer, types):
                self._note(kind, name, output)
        if self.step == self.trainer.spec.watch_step and name:
            self.seen.probes.setdefault("layer_order", []).append(name)
            self.recorder.add("output", name, self.micro_batch, output)
            if not output.stop_gradient:
                hook = functools.partial(self._record_output_gradient, name, self.micro_batch)
                output.register_hook(hook)

    def _record_output_gradient(self, name: str, micro_batch: int, gradient: Any) -> None:
        self.recorder.add("output_grad", name, micro_batch, gradient)


def _keeps_batch_split(inputs: Any, output: Any) -> bool:
    """Whether each data-parallel rank computed only its own rows, so that gradients are partial."""
    tensors = [one for one in (*inputs[:1], output) if is_float(one) and one.is_dist()]
    splits = {placement_name(one.placements[0]) for one in tensors}
    return output.placements[0].is_shard() and len(splits) == 1
