"""Reads how fleet divides a training among the ranks. Its tensors do not say so themselves."""

import importlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import paddle
from paddle import nn
from paddle.distributed import fleet

from ampcheck.paddle_internals.lookup import Wrapper, private, setting, wrap
from ampcheck.paddle_internals.optimizers import inner_optimizer, keep_parameter_groups
from ampcheck.paddle_types import Function, Group, Layer, Optimizer, PaddleObject, Scaler, Tensor

_STAGE_1 = "meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer:DygraphShardingOptimizer"
_SPLIT_STAGE_1 = f"{_STAGE_1}V2"
_STAGE_2 = "meta_parallel.sharding.group_sharded_stage2:GroupShardedStage2"
_STAGE_2_OPTIMIZER = (
    "meta_parallel.sharding.group_sharded_optimizer_stage2:GroupShardedOptimizerStage2"
)
_STAGE_3 = "meta_parallel.sharding.group_sharded_stage3:GroupShardedStage3"
_HYBRID = "meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer:HybridParallelOptimizer"
_HYBRID_CLIP = _HYBRID.replace(":HybridParallelOptimizer", ":HybridParallelClipGrad")
_SHARDED_CLIP = "meta_parallel.sharding.group_sharded_utils:GroupShardedClipGrad"
_MAIN_GRAD_OPTIMIZER = "utils.mix_precision_utils:MixPrecisionOptimizer"
_NETWORK_WRAPPERS = (
    "meta_parallel.meta_parallel_base:MetaParallelBase",
    "utils.mix_precision_utils:MixPrecisionLayer",
    _STAGE_2,
    _STAGE_3,
)
_UNFOLLOWED_OPTIONS = (
    *("tensor_fusion", "comm_overlap", "pp_overlap", "_broadcast_overlap", "_reduce_overlap"),
    *("_all_gather_overlap_forward", "_offload", "enable_fuse_optimizer_states"),
)
_HYBRID_CLIP_EPSILON = 1e-6


def _class(path: str) -> PaddleObject:
    module, name = path.split(":")
    return private(importlib.import_module(f"paddle.distributed.fleet.{module}"), name)


@dataclass
class Sharding:
    """How one optimizer's state is divided. A rank owns a range of each flattened parameter."""

    stage: int
    owner: PaddleObject
    """Paddle's object that does the sharding."""
    group: Group
    is_flat: bool = False
    """Whether the optimizer updates flat slices, and not whole parameters."""
    was_reduced: bool = False
    """Whether stage 1 has sent this step's gradients to their owners."""

    def owned(self, parameter: Tensor) -> range | None:
        """Return the elements that this rank updates, or None if every rank updates them all."""
        size, name = math.prod(parameter.shape), parameter.name
        if self.stage == 3:
            if not (slices := setting(self.owner, "param2buffer").get(name)):
                return None
            start, stop = slices[self.group.rank]
        elif self.is_flat:
            if not (buffers := self.owner.param2bucket.get(name)):
                return None
            view = private(buffers[0], "_sharding_param_grad_view")[name]
            offset = setting(view, "index")
            start, stop = (setting(view, end) - offset for end in ("param_begin", "param_end"))
        else:
            is_first = self.stage == 1
            optimizers = [self.owner] if is_first else setting(self.owner, "sharding_optimizers")
            tables = (
                setting(own, "param2rank") if is_first else own.param2rank for own in optimizers
            )
            if not (ranks := next((table for table in tables if name in table), None)):
                return None
            start, stop = 0, size * (ranks[name] == self.group.rank)
        return range(int(start), min(int(stop), size))

    @property
    def is_reduced(self) -> bool:
        """Whether only the owners' gradients count by now."""
        return self.stage > 1 or self.was_reduced

    @property
    def averages_in_step(self) -> bool:
        """Whether the owners hold sums, which the step will divide by the number of ranks."""
        return self.stage == 2 and bool(self.owner.scale_in_opt)

    def unfollowed_options(self) -> list[str]:
        """Return the options that are on, and that move tensors where `owned` cannot find them."""
        owners = [self.owner, *vars(self.owner).get("_sharding_optimizers", ())]
        owners += vars(self.owner).get("_comm_buffer_list", ())
        names = (*_UNFOLLOWED_OPTIONS, "_free_grads_in_comm")
        return [name.strip("_") for name in names if any(vars(own).get(name) for own in owners)]


def sharding_of(optimizer: Optimizer) -> Sharding | None:
    return getattr(inner_optimizer(optimizer), "ampcheck_sharding", None)


def watch(step_wrapper: Wrapper, before_sharding: Callable[[], None]) -> None:
    """Note each sharding that is set up from now on, and wrap every way of taking a step."""

    def announced(construct: Function) -> Function:
        def announce_and_construct(*arguments: object, **options: object) -> None:
            before_sharding()
            construct(*arguments, **options)

        return announce_and_construct

    def stage_1(construct: Function) -> Function:
        def construct_and_note(wrapper: Optimizer, optimizer: Optimizer, hcg: PaddleObject) -> None:
            keep_parameter_groups(optimizer)
            construct(wrapper, optimizer, hcg)
            is_flat = isinstance(wrapper, _class(_SPLIT_STAGE_1))
            sharding = Sharding(1, wrapper, hcg.get_sharding_parallel_group(), is_flat)
            inner_optimizer(optimizer).ampcheck_sharding = sharding

        return construct_and_note

    def reduction(reduce: Function) -> Function:
        def reduce_and_note(wrapper: Optimizer, *arguments: object, **options: object) -> None:
            reduce(wrapper, *arguments, **options)
            inner_optimizer(wrapper).ampcheck_sharding.was_reduced = True

        return reduce_and_note

    def later_stage(construct: Function) -> Function:
        def construct_and_note(network: Layer, *arguments: object, **options: object) -> None:
            stage = 2 if isinstance(network, _class(_STAGE_2)) else 3
            construct(network, *arguments, **options)
            optimizers = setting(network, "sharding_optimizers" if stage == 2 else "optim")
            for optimizer in optimizers if stage == 2 else [optimizers]:
                keep_parameter_groups(optimizer)
                sharding = Sharding(stage, network, setting(network, "group"), stage == 3)
                inner_optimizer(optimizer).ampcheck_sharding = sharding
                # These stages give the optimizer a `step` of its own, which reduces first.
                optimizer.step = step_wrapper(optimizer.step.__func__).__get__(optimizer)

        return construct_and_note

    for kind in map(_class, (_STAGE_1, _SPLIT_STAGE_1)):
        wrap(kind, "__init__", stage_1)
        wrap(kind, "reduce_gradients", reduction)
    for kind in map(_class, (_STAGE_2, _STAGE_3)):
        wrap(kind, "__init__", later_stage)
    for kind in map(_class, (_STAGE_1, _SPLIT_STAGE_1, _STAGE_2_OPTIMIZER, _STAGE_3)):
        wrap(kind, "__init__", announced)
    for kind in map(_class, (_STAGE_1, _SPLIT_STAGE_1, _HYBRID, _MAIN_GRAD_OPTIMIZER)):
        for name in vars(kind).keys() & {"step", "_step", "minimize"}:
            wrap(kind, name, step_wrapper)


def hybrid_groups() -> PaddleObject | None:
    """Return fleet's groups, if it uses any parallelism other than data parallelism."""
    groups = getattr(fleet.fleet, "_hcg", None)
    world = paddle.distributed.get_world_size()
    return groups if groups and groups.get_data_parallel_world_size() < world else None


def unwrapped(layer: Layer) -> Layer:
    """Skip Paddle's wrappers, so that parameters keep the names that the script uses."""
    is_wrapper = isinstance(layer, (paddle.DataParallel, *map(_class, _NETWORK_WRAPPERS)))
    return unwrapped(next(layer.children())) if is_wrapper else layer


def plain_clip(clip: PaddleObject) -> tuple[PaddleObject, float]:
    """Return the clip that fleet has wrapped, and what the wrapper adds to the norm."""
    if type(clip) is _class(_HYBRID_CLIP):
        return plain_clip(setting(clip, "clip"))[0], _HYBRID_CLIP_EPSILON
    return (setting(clip, "clip") if type(clip) is _class(_SHARDED_CLIP) else clip), 0.0


def clips_by_own_norm(optimizer: Optimizer) -> bool:
    return type(setting(inner_optimizer(optimizer), "grad_clip")) is nn.ClipGradByGlobalNorm


def skips_on_own_overflow(scaler: Scaler) -> bool:
    """Return whether the scaler looks for an overflow only in this rank's `grad`."""
    unscale = getattr(private(scaler, "_unscale"), "__func__", None)
    return bool(scaler.is_enable()) and unscale is private(paddle.amp.AmpScaler, "_unscale")


def misses_main_grad(scaler: Scaler | None, parameters: Iterable[Tensor]) -> bool:
    """Return whether the gradients are in `main_grad`, and the scaler reads only `grad`."""
    dense = (parameter for parameter in parameters if not parameter.is_dist())
    has_main_grad = any(getattr(parameter, "main_grad", None) is not None for parameter in dense)
    return has_main_grad and scaler is not None and skips_on_own_overflow(scaler)


def shared_weights(layer: Layer) -> Iterator[tuple[str, Tensor, list[int]]]:
    """Yield each weight that a PipelineLayer shares between stages, with the ranks that do.

    Its name is the same on all of them, although their layers may be of different classes.
    """
    for shared in layer.shared_comm.values() if isinstance(layer, pipeline_layer()) else ():
        key = next(key for key, own in layer.shared_layers.items() if own is shared["layer"])
        for attribute in shared["weight_attr"]:
            weight = getattr(shared["layer"], attribute)
            yield f"shared_layers.{key}.{attribute}", weight, shared["ranks"]


def parallel_linears() -> tuple[PaddleObject, ...]:
    """Return fleet's linear layers, none of which is an `nn.Linear`."""
    kinds = (
        "layers.mpu.mp_layers:{}ParallelLinear",
        "utils.sequence_parallel_utils:{}SequenceParallelLinear",
    )
    return tuple(_class(kind.format(side)) for kind in kinds for side in ("Column", "Row"))


def pipeline_layer() -> PaddleObject:
    return _class("meta_parallel.parallel_layers.pp_layers:PipelineLayer")
