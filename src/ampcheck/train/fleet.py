"""Training through fleet's APIs, for comparison with the same case under auto-parallel."""

import functools

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import mix_precision_utils
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients
from paddle.distributed.sharding import group_sharded_parallel

from ampcheck import cpu_half
from ampcheck.cases.axes import PADDLE_DTYPES
from ampcheck.cases.recipe import RunSpec
from ampcheck.data.batches import Batch, validation_batch
from ampcheck.models.api import Model
from ampcheck.paddle_internals import fleet as fleet_internals
from ampcheck.paddle_types import Layer, Optimizer, Tensor
from ampcheck.record.fleet import FleetMesh, FleetRecorder
from ampcheck.record.observer import Observer
from ampcheck.train import calling, optimizers
from ampcheck.train.dygraph import DygraphTrainer
from ampcheck.train.trainer import Trainer

_SMALLEST_SLICED = 100
"""Stage 3 slices parameters with more elements, so it slices the matrices and not the biases."""


class _Shared(meta_parallel.SharedLayerDesc):
    """Describes a layer that is built already, and whose weight another stage holds too."""

    def __init__(self, layer: Layer) -> None:
        super().__init__("tied", type(layer))
        self.build_layer = lambda **_: layer


class FleetTrainer(DygraphTrainer):
    """Each rank builds the whole network, and keeps its own stage and its own part of a layer."""

    def __init__(self, spec: RunSpec, model: Model) -> None:
        if paddle.get_device() == "cpu":
            cpu_half.emulate_gpu()
        fleet_internals.watch(lambda step: step, lambda: None)
        Trainer.__init__(self, spec, model)
        case, stage = self.case, self._stage
        self.meshes, self.loader, self._loss_weight = [], None, 1.0
        self.seen.probes.whole_batch = []
        self.inner_optimizer = self.optimizer
        self.scaler = optimizers.new_scaler(model, self.recipe, case.dtype == "fp16")
        if case.level:
            dtype, excluded = PADDLE_DTYPES[case.dtype], self.excluded_layers() or None
            paddle.amp.decorate(stage, self.optimizer, case.level, dtype, excluded_layers=excluded)
            if case.mastergrad:
                mix_precision_utils.MixPrecisionLayer(stage, dtype)
                self.optimizer = mix_precision_utils.MixPrecisionOptimizer(self.optimizer)
        if case.sp:
            sequence.register_sequence_parallel_allreduce_hooks(stage, case.micro_batches, False)
        self._distribute()
        self.recorder = FleetRecorder(None, FleetMesh(self.optimizer), self.parameters)
        self.observer = Observer(
            stage, [self.optimizer], self.scaler, self.setup, self.seen, self.recorder
        )

    def to_tensors(self, batch: Batch) -> Batch:
        index = dist.get_rank() // self.case.tp % self.case.dp
        inputs, labels = (rows.reshape(self.case.dp, -1, *rows.shape[1:])[index] for rows in batch)
        return calling.to_tensors((inputs, labels), [], widen=False)

    def step(self, step: int) -> None:
        if sharding := fleet_internals.sharding_of(self.optimizer):
            sharding.was_reduced = False
        if self.case.pp == 1:
            super().step(step)
            return
        self.begin(step)
        self._loss_weight = self.recipe.loss_weight(step)

        def record_and_step(optimizer: Optimizer) -> None:
            self.after_backward(step)
            paddle.amp.GradScaler.step(self.scaler, optimizer)

        self.scaler.step = record_and_step  # train_batch leaves no other place between the two
        with self.auto_cast():
            batch = list(self.to_tensors(self.batch(step)))
            loss = self.network.train_batch(batch, self.optimizer, scaler=self.scaler)
        self.seen.losses.append(self._averaged(float(loss) / self._loss_weight))
        self.observer.end()

    def forward_backward(self, step: int) -> float | None:
        loss = super().forward_backward(step)
        if self.case.mastergrad and isinstance(self.network, paddle.DataParallel):
            # DataParallel does not reduce main_grad, so trainers do.
            fused_allreduce_gradients(self.network.parameters(), self._groups)
        return self._averaged(loss)

    def validate(self) -> float | None:
        if self.case.pp == 1:
            return self._averaged(super().validate())
        self._loss_weight = 1.0
        batch = list(self.to_tensors(validation_batch(self.model, self.recipe)))
        with paddle.no_grad(), self.auto_cast():
            return self._averaged(float(self.network.eval_batch(batch, compute_loss=True)))

    def _averaged(self, loss: float | None) -> float:
        """Return the whole batch's loss. The ranks of one data-parallel index have the same."""
        dist.all_reduce(total := paddle.to_tensor([loss], "float64"))
        return float(total.item() / self.case.ranks)

    def _place(self) -> Optimizer:
        case, strategy = self.case, fleet.DistributedStrategy()
        strategy.hybrid_configs = {
            "dp_degree": 1 if case.zero else case.dp,
            "sharding_degree": case.dp if case.zero else 1,
            "mp_degree": case.tp,
            "pp_degree": case.pp,
            "order": ["pp", "dp", "sharding", "sep", "mp"],
        }
        strategy.hybrid_configs["sharding_configs"].split_param = case.has("splitparam")
        rows = len(self.batch(0)[0]) // case.dp // case.micro_batches
        strategy.pipeline_configs = {
            "accumulate_steps": case.micro_batches,
            "micro_batch_size": rows,
        }
        fleet.init(is_collective=True, strategy=strategy)
        self._groups = fleet.get_hybrid_communicate_group()
        self.copy_tied_parameters()
        if case.tp > 1:
            self._split_layers()
        own = (
            (name, child)
            for name, child in self.network.named_children()
            if dist.get_rank() in self.partition.mesh(name).process_ids
        )
        self._stage = nn.Sequential(*own)
        return optimizers.new_optimizer(
            self.model, self.recipe, self._stage, self.setup, lambda name: name in self._decayed
        )

    def _split_layers(self) -> None:
        """Replace the plan's Linear layers with fleet's, and give them this rank's weights."""
        case, layers = self.case, self.partition.layers
        column, row = meta_parallel.ColumnParallelLinear, meta_parallel.RowParallelLinear
        if case.sp:
            column, row = sequence.ColumnSequenceParallelLinear, sequence.RowSequenceParallelLinear
        kinds = {
            0: functools.partial(row, input_is_parallel=True),
            1: functools.partial(column, gather_output=False),
        }
        meta_parallel.model_parallel_random_seed(self.recipe.seed)
        for name, whole in layers.items():
            if (dim := self.partition.tp_dim(name, "weight")) is None:
                continue
            split = kinds[dim](*whole.weight.shape, has_bias=whole.bias is not None)
            for attribute, parameter in split.named_parameters():
                values = getattr(whole, attribute)
                if parameter.is_distributed:
                    values = values.split(case.tp, parameter.split_axis)[dist.get_rank() % case.tp]
                parameter.set_value(values.contiguous())
            parent, _, child = name.rpartition(".")
            setattr(layers[parent], child, split)
        for block in (layers[name] for name in self.partition.blocks if case.sp):
            block.register_forward_pre_hook(lambda _, x: sequence.ScatterOp.apply(x[0]))
            block.register_forward_post_hook(lambda _, __, y: sequence.GatherOp.apply(y))

    def _distribute(self) -> None:
        case = self.case
        if case.zero > 1:
            self.network, self.optimizer, self.scaler = group_sharded_parallel(
                self.network,
                self.optimizer,
                "os_g" if case.zero == 2 else "p_g_os",
                self.scaler,
                self._groups.get_sharding_parallel_group(),
                segment_size=_SMALLEST_SLICED,
            )
            return
        if case.pp > 1:
            block = type(self.partition.layers[self.partition.blocks[0]]).__name__
            copies = self.seen.probes.copies
            tied = {name.rpartition(".")[0] for name in (*copies, *copies.values())}
            children = self.network.named_children()
            self.network = meta_parallel.PipelineLayer(
                [_Shared(child) if name in tied else child for name, child in children],
                topology=self._groups.topology(),
                loss_fn=self._weighted_loss,
                seg_method=f"layer:{block}",
                num_virtual_pipeline_stages=case.chunks // case.pp,
            )
        self.network = fleet.distributed_model(self.network)
        self.optimizer = fleet.distributed_optimizer(self.optimizer)
        self.scaler = fleet.distributed_scaler(self.scaler)

    def _weighted_loss(self, output: Tensor, labels: Tensor) -> Tensor:
        loss = calling.output_loss(self.model, output, labels)
        with paddle.amp.auto_cast(enable=False):
            return loss.astype("float32") * self._loss_weight
