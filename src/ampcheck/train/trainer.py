"""The base of all trainers: the network, its optimizer, and the loop over steps."""

import abc
import contextlib
import random
from dataclasses import replace

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

from ampcheck.cases import recipe as constants
from ampcheck.cases.features import SCHEDULES
from ampcheck.cases.recipe import TENSOR_STEPS, RunSpec
from ampcheck.data.batches import Batch, require_two_arrays, training_batch
from ampcheck.errors import UsageError
from ampcheck.launch import heartbeat
from ampcheck.models.api import BuildOptions, Model
from ampcheck.paddle_types import Layer, Optimizer, Tensor
from ampcheck.record.recorder import Recorder
from ampcheck.record.trace import ParameterSpec, RankRecord, RankTrace, Setup
from ampcheck.train import calling, linear_probe, optimizers, placement
from ampcheck.train.partition import Partition, dotted, stage_meshes
from ampcheck.train.weights import set_weights

_BATCHES_AT_ONCE = 20
_BATCH_NORMS = (nn.BatchNorm, nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D, nn.SyncBatchNorm)
_FP16_NORMS = (nn.LayerNorm, nn.InstanceNorm1D, nn.InstanceNorm2D, nn.InstanceNorm3D)


class Trainer(abc.ABC):
    """Builds the network in fp32, places it on its meshes, and gives it the baseline's weights."""

    def __init__(self, spec: RunSpec, model: Model) -> None:
        self.spec, self.case, self.recipe, self.model = spec, spec.case, spec.recipe, model
        self.recorder, self.seen = Recorder(), RankTrace()
        self.is_distributed = self.case.ranks > 1 or model.plan.placed_by_model
        self.meshes = stage_meshes(self.case) if self.is_distributed else []
        self._batches: dict[int, Batch] = {}
        for word in sorted(self.case.features & {"static", *SCHEDULES}):
            require_two_arrays(model, self.batch(0), word)
        self.network = self._build()
        self.partition = Partition(self.network, model.plan, self.case, self.meshes)
        self._probe_linear_layers()
        self.setup = Setup(
            self._parameter_specs(),
            self.recipe.initial_learning_rate(model.learning_rate, model.sgd_learning_rate),
            unmatched_patterns=self.partition.unmatched_patterns(self.network),
        )
        if not self.case.has("lazy"):
            set_weights(self.network, spec.weights)
        if self.recipe.clip:
            self.setup.clip_norm = spec.clip_norm or self._half_of_first_gradient_norm()
        owners = _first_names(self.network)
        self.optimizer = self._place()
        self.schedule = optimizers.schedule_of(self.optimizer)
        self.parameters: dict[str, Tensor] = dict(self.network.named_parameters())
        self._record_untied_copies(owners)
        # Placing a parameter renames it, and dist.parallelize does so after the optimizer is made.
        specs = self.setup.parameters
        self._decayed = {p.name for name, p in self.parameters.items() if specs[name].weight_decay}
        if self.case.has("lazy"):
            self._initialize_lazily()
        self._seed()

    @abc.abstractmethod
    def step(self, step: int) -> None:
        """Train on one batch, record its tensors, and add this step's entries to `seen`."""

    @abc.abstractmethod
    def record_state(self, step: int) -> None:
        """Record the weights and the optimizer's state as they are before `step`."""

    def finish(self) -> None:  # noqa: B027
        """Run the validation and the probes that follow the last step."""

    def run(self) -> None:
        watched = self.spec.watch_step
        self.run_steps(self.recipe.steps if watched is None else watched + 1)
        if watched is None:
            self.finish()

    def run_steps(self, stop: int) -> None:
        start = self.setup.first_step + len(self.seen.stepped)
        if not self.seen.stepped:
            self.record_state(start)
        for step in range(start, stop):
            self.step(step)
            if self.schedule:
                self.schedule.step()
            if self.records(step):
                self.record_state(step + 1)
            reports = self.recipe.steps > TENSOR_STEPS and dist.get_rank() == self.case.ranks - 1
            heartbeat(f"step {step + 1}/{self.recipe.steps}" if reports else None)

    def records(self, step: int) -> bool:
        return step - self.setup.first_step < TENSOR_STEPS

    def record(self) -> RankRecord:
        return RankRecord(self.setup, self.seen, self.recorder.export())

    def batch(self, step: int) -> Batch:
        """Return a step's batch. Several are drawn at once, as NumPy is slow on cold caches."""
        if step not in self._batches:
            stop = min(step + _BATCHES_AT_ONCE, self.recipe.steps)
            drawn = {at: training_batch(self.model, self.recipe, at) for at in range(step, stop)}
            self._batches = drawn
        return self._batches[step]

    def to_tensors(self, batch: Batch) -> Batch:
        return calling.to_tensors(batch, self.meshes, widen=self.case.dtype == "fp64")

    def shard_optimizer(self) -> None:
        """Shard the optimizer. Call it after amp.decorate: stages 2 and 3 read master_grad."""
        is_shardable = isinstance(self.optimizer, optimizers.SHARDABLE)
        if self.is_distributed and is_shardable and not self.case.has("parallelize"):
            stage = getattr(dist, f"ShardingStage{self.case.zero}") if self.case.zero else None
            sharding = stage and stage("dp", self.meshes[0])
            self.optimizer = dist.shard_optimizer(self.optimizer, sharding)

    def excluded_layers(self) -> list[Layer]:
        """Return amp.decorate's excluded_layers: one layer with sublayers, and one type."""
        if not self.case.has("excluded"):
            return []
        last = (self.partition.blocks or list(self.partition.layers))[-1]
        return [self.partition.layers[last], nn.Embedding]

    def copy_tied_parameters(self) -> None:
        """Give each stage its own copy. It starts as zeros, since the pipeline must fill it."""
        originals: dict[int, str] = {}
        specs, weights = self.setup.parameters, dict(self.spec.weights or {})
        for path, layer in self.partition.layers.items():
            for attribute, parameter in list(layer.named_parameters(include_sublayers=False)):
                name, ranks = dotted(path, attribute), self.partition.mesh(path).process_ids
                original = originals.setdefault(id(parameter), name)
                if specs[original].ranks == ranks:
                    continue
                zeros = nn.initializer.Constant(0)
                with paddle.LazyGuard() if self.case.has("lazy") else contextlib.nullcontext():
                    copy = layer.create_parameter(parameter.shape, default_initializer=zeros)
                setattr(layer, attribute, copy)
                self.seen.probes.copies[name] = self.partition.originals[name] = original
                specs[name] = replace(specs[original], ranks=ranks)
                weights[name] = np.zeros(parameter.shape)
        self.spec = replace(self.spec, weights=self.spec.weights and weights)

    def _record_untied_copies(self, owners: dict[str, str]) -> None:
        """Register shared weights that placing has separated as copies, which must stay equal."""
        specs = self.setup.parameters
        for name in sorted(self.parameters.keys() - specs.keys()):
            specs[name] = replace(
                specs[owners[name]], ranks=self.parameters[name].process_mesh.process_ids
            )
            self.seen.probes.copies[name] = owners[name]

    def _seed(self) -> None:
        paddle.seed(self.recipe.seed)
        np.random.seed(self.recipe.seed)
        random.seed(self.recipe.seed)

    def _build(self) -> Layer:
        case, recipe = self.case, self.recipe
        vocab_size = recipe.tokens.vocab_size if recipe.tokens else BuildOptions.vocab_size
        options = BuildOptions(
            recipe.depth, vocab_size, recipe.dropout, recipe.tied, recipe.expert_groups,
            case.dp, case.tp, case.pp, case.cp,
            case.features | {"withlora"} if recipe.lora else case.features,
        )  # fmt: skip
        self._seed()
        with paddle.LazyGuard() if case.has("lazy") else contextlib.nullcontext():
            network = self.model.build(options)
        if not isinstance(network, nn.Layer) or not network.parameters():
            raise UsageError(f"{self.model.name}'s build must return an nn.Layer with parameters.")
        if case.dtype == "fp64":
            set_weights(network, self.spec.weights)
            network.to(dtype="float64")
        return network

    def _probe_linear_layers(self) -> None:
        if self.case.has("legacylinear"):
            with contextlib.suppress(ValueError):  # before Paddle 3.3.1 there is no other kind
                paddle.set_flags({"FLAGS_use_legacy_linear": True})
        if self.case.mastergrad and self.case.ranks > 1:
            layers = linear_probe.layers_that_gather_batch(self.partition.layers)
            self.seen.probes.whole_batch = layers

    def _parameter_specs(self) -> dict[str, ParameterSpec]:
        excluded = self.excluded_layers()
        kept = excluded[0].sublayers(include_self=True) if excluded else []
        fp32_types = (*_BATCH_NORMS, *_FP16_NORMS * (self.case.dtype == "fp16"), *excluded[1:])
        specs: dict[str, ParameterSpec] = {}
        owners: dict[int, ParameterSpec] = {}
        for path, layer in self.partition.layers.items():
            keeps_fp32 = isinstance(layer, fp32_types) or any(layer is other for other in kept)
            for attribute, parameter in layer.named_parameters(include_sublayers=False):
                if id(parameter) in owners:  # a tied weight is cast if any of its layers is
                    owners[id(parameter)].keeps_fp32 &= keeps_fp32
                    continue
                is_vector = parameter.ndim < 2
                has_own_rate = self.recipe.groups and is_vector
                specs[dotted(path, attribute)] = owners[id(parameter)] = ParameterSpec(
                    *self._expected_placement(path, attribute, parameter),
                    keeps_fp32,
                    0.0 if is_vector or self.recipe.optimizer == "sgd" else constants.WEIGHT_DECAY,
                    constants.VECTOR_GROUP_LR_FACTOR if has_own_rate else 1.0,
                    trainable=not parameter.stop_gradient,
                )
        return specs

    def _expected_placement(
        self, path: str, attribute: str, parameter: Tensor
    ) -> tuple[list[int], int | None]:
        if not self.is_distributed:
            return [0], None
        if not self.model.plan.placed_by_model:
            return self.partition.mesh(path).process_ids, self.partition.tp_dim(path, attribute)
        if not parameter.is_dist():  # Paddle replicates it on the mesh of the first op that uses it
            return [], None
        split = parameter.placements[-1]
        is_split = split.is_shard() and self.case.tp > 1
        return parameter.process_mesh.process_ids, split.get_dim() if is_split else None

    def _half_of_first_gradient_norm(self) -> float:
        """Choose the clip's threshold in a one-rank baseline. Training reseeds afterwards."""
        statistics = {name: t.clone() for name, t in self.network.state_dict().items()}
        calling.loss_of(self.model, self.network, *self.to_tensors(self.batch(0))).backward()
        gradients = [p.grad for p in self.network.parameters() if p.grad is not None]
        norm = sum(float(gradient.square().sum()) for gradient in gradients) ** 0.5
        self.network.clear_gradients(set_to_zero=False)
        self.network.set_state_dict(statistics)
        return float(f"{norm / 2:.2g}") * self.recipe.loss_factor

    def _place(self) -> Optimizer:
        if self.case.has("parallelize"):
            optimizer = self._new_optimizer()
            self.network, optimizer = placement.parallelize(self.partition, self.network, optimizer)
            return optimizer
        if self.is_distributed and not self.model.plan.placed_by_model:
            placement.place_by_hand(self.partition)
        return self._new_optimizer()

    def _new_optimizer(self) -> Optimizer:
        return optimizers.new_optimizer(
            self.model, self.recipe, self.network, self.setup, lambda name: name in self._decayed
        )

    def _initialize_lazily(self) -> None:
        """Record the weights that Paddle draws, and then replace them with the baseline's."""
        for name, parameter in self.parameters.items():
            parameter.initialize()
            self.recorder.add("drawn", name, 0, parameter)
        set_weights(self.network, self.spec.weights)


def _first_names(network: Layer) -> dict[str, str]:
    """Map every name of every parameter to that parameter's first name."""
    first: dict[int, str] = {}
    every = network.named_parameters(remove_duplicate=False)
    return {name: first.setdefault(id(parameter), name) for name, parameter in every}
