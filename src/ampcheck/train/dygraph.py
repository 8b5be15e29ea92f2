"""Training in dygraph mode."""

import functools
from collections.abc import Iterator

import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.utils import recompute

from ampcheck.cases import recipe as constants
from ampcheck.cases.axes import PADDLE_DTYPES
from ampcheck.cases.recipe import RunSpec
from ampcheck.data.batches import has_two_arrays, micro_batches, row_count, validation_batch
from ampcheck.models.api import Model, matches
from ampcheck.paddle_internals.optimizers import inner_optimizer
from ampcheck.paddle_internals.tensors import local_part
from ampcheck.paddle_types import Function, Nested, PaddleObject, Tensor
from ampcheck.record.observer import Observer
from ampcheck.record.overflow import plant_overflow
from ampcheck.record.probes import LoaderRows, ModelFacts
from ampcheck.record.recorder import with_partials_summed
from ampcheck.train import calling, optimizers
from ampcheck.train.loader import sharded_batches
from ampcheck.train.trainer import Trainer


class DygraphTrainer(Trainer):
    loader: Iterator[list[Tensor]] | None = None
    _rows_read: LoaderRows | None = None

    def __init__(self, spec: RunSpec, model: Model) -> None:
        super().__init__(spec, model)
        case = self.case
        self.inner_optimizer = inner_optimizer(self.optimizer)
        if case.level:
            paddle.amp.decorate(
                self.network,
                self.inner_optimizer,
                case.level,
                PADDLE_DTYPES[case.dtype],
                master_grad=case.mastergrad,
                excluded_layers=self.excluded_layers() or None,
            )
        scaler = optimizers.new_scaler(model, self.recipe, case.dtype == "fp16")
        self.scaler = dist.shard_scaler(scaler) if self.is_distributed else scaler
        self.observer = Observer(
            self.network, [self.optimizer], self.scaler, self.setup, self.seen, self.recorder,
            is_exempt=lambda layer: matches(layer, model.fp32_layers),
        )  # fmt: skip
        if case.micro_batches > 1:
            self.observer.watch_micro_batches()
        self.shard_optimizer()
        for name in self.partition.blocks if case.has("recompute") else ():
            block = self.partition.layers[name]
            reentrant = not case.has("nonreentrant")
            block.forward = functools.partial(_recomputed, block.forward, reentrant)
        if case.has("loader"):
            self.loader, self._rows_read = sharded_batches(self)
        if case.has("peek"):
            with self.observer.paused():  # this call may take a step, which is not step 0
                self.optimizer.state_dict()

    def auto_cast(self) -> PaddleObject:
        case = self.case
        white, black = constants.custom_lists(case)
        return paddle.amp.auto_cast(
            enable=case.level is not None,
            custom_white_list=white or None,
            custom_black_list=black or None,
            level=case.level or "O1",
            dtype=PADDLE_DTYPES[case.dtype if case.level else "fp16"],
            use_promote=not case.has("nopromote"),
        )

    def begin(self, step: int) -> None:
        # Dtypes are recorded twice, because some faults need optimizer state and some its absence.
        first_or_last = step in (self.setup.first_step, self.recipe.steps - 1)
        outputs, peaks = step == self.spec.watch_step, self.spec.watches_peaks
        self.observer.begin(step, self.records(step), first_or_last, outputs, peaks)

    def step(self, step: int) -> None:
        self.begin(step)
        self.seen.losses.append(self.forward_backward(step))
        self.after_backward(step)
        if step not in self.recipe.planted_overflows or self.case.dtype == "fp16":
            self._update()
        self.optimizer.clear_grad(**{"set_to_zero": False} if self.case.has("release") else {})
        self.observer.end()

    def after_backward(self, step: int) -> None:
        if step in self.recipe.planted_overflows and self.case.dtype == "fp16":
            turn = self.recipe.planted_overflows.index(step)
            plant_overflow(self.parameters, self.setup.parameters, turn)
        self.observer.after_backward()

    def forward_backward(self, step: int) -> float | None:
        """Leave the step's scaled gradients on the parameters, and return its loss."""
        batch = self.batch(step)
        losses = []
        for index, (part, share) in enumerate(micro_batches(batch, self.case.micro_batches)):
            self.observer.micro_batch = index
            loss = self._loss(*(next(self.loader) if self.loader else self.to_tensors(part)))
            weight = share * self.recipe.loss_weight(step)
            self.scaler.scale(loss if weight == 1 else loss * weight).backward()
            losses += [share * value for value in [loss_value(loss)] if value is not None]
        return sum(losses) if losses else None

    def record_state(self, step: int) -> None:
        self.observer.record_state(step)

    def finish(self) -> None:
        self.observer.close()
        if self.spec.is_baseline:
            self.seen.probes.model = self._model_facts()
        self.seen.validation_loss = self.validate()
        self.seen.probes.loader = self._rows_read

    def validate(self) -> float | None:
        self.network.eval()
        with paddle.no_grad():
            return loss_value(
                self._loss(*self.to_tensors(validation_batch(self.model, self.recipe)))
            )

    def _model_facts(self) -> ModelFacts:
        is_shardable = isinstance(self.inner_optimizer, optimizers.SHARDABLE)
        return ModelFacts(
            own_parts=[part for part in ("optimizer", "scaler") if getattr(self.model, part)],
            is_random=_has_drawn(self.recipe.seed),
            unshardable="" if is_shardable else type(self.inner_optimizer).__name__,
            rows=row_count(self.batch(0)),
            has_two_arrays=has_two_arrays(self.batch(0)),
        )

    def _loss(self, inputs: Nested, labels: Nested) -> Tensor:
        with self.auto_cast():
            loss = calling.loss_of(self.model, self.network, inputs, labels)
            if not self.case.has("nested"):
                return loss
            other = "bfloat16" if self.case.dtype == "fp16" else "float16"
            with paddle.amp.auto_cast(enable=False, dtype=other):
                return loss * 1.0

    def _update(self) -> None:
        if self.case.has("minimize"):
            # In dygraph mode the loss only has to be a tensor: the gradients are there already.
            self.scaler.minimize(self.optimizer, paddle.zeros([]))
            return
        if self.case.has("unscale"):
            self.scaler.unscale_(self.optimizer)
        self.scaler.step(self.optimizer)
        self.scaler.update()


def _has_drawn(seed: int) -> bool:
    """Return whether anything has drawn from Paddle's generator since `paddle.seed(seed)`."""
    following = paddle.rand([8]).tolist()
    paddle.seed(seed)
    return bool(following != paddle.rand([8]).tolist())


def _recomputed(
    forward: Function, reentrant: bool, *inputs: Nested, **keywords: PaddleObject
) -> Nested:
    """Recompute a block. Reentrant recompute gives no gradients unless an input needs one."""
    has_gradient = any(isinstance(x, paddle.Tensor) and not x.stop_gradient for x in inputs)
    return recompute(forward, *inputs, use_reentrant=reentrant and has_gradient, **keywords)


def loss_value(loss: Tensor) -> float | None:
    """Return the whole loss as a number, or None on a rank that does not hold it."""
    if local_part(loss) is None:
        return None
    whole: Tensor = local_part(with_partials_summed(loss.detach()))
    return float(whole)
