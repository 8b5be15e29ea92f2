"""What `dist.to_static` needs and the CPU wheel lacks: rings, send and recv, and fused linear."""

import functools
import importlib
import itertools
import os

import paddle
from paddle.base import core

from ampcheck.cpu_half import native
from ampcheck.paddle_types import Group, PaddleObject, Tensor, Value

_HALVES = (core.DataType.FLOAT16, core.DataType.BFLOAT16)


def install() -> None:
    groups = importlib.import_module("paddle.distributed.auto_parallel.static.process_group")
    native.replace(groups.ProcessGroup, "instantiate", _instantiate_ring)
    _route_world_barrier()
    native.library().cpu_half_add_message_kernels()
    _drop_stream_events()
    _add_halves_directly()
    _fuse_linear()


def _instantiate_ring(group: Group) -> None:
    """Create a ring on Gloo. Disjoint groups can have the same id, so the key lists the ranks."""
    rank = paddle.distributed.get_rank()
    if not group._is_instantiate and group.nranks > 1 and rank in group.ranks:
        key = f"ring/{group.id}/{'-'.join(map(str, group.ranks))}"
        store = core.create_or_get_global_tcp_store()
        core.CommContextManager.create_gloo_comm_context(
            store, key, group.local_rank(rank), group.nranks
        )
        native.library().cpu_half_add_ring(group.id, os.fsencode(key))
    group._is_instantiate = True


def _route_world_barrier() -> None:
    """Implement the legacy barrier op for ring 0 (all ranks). On a CPU it has no communicator."""
    legacy, count = paddle._legacy_C_ops.barrier, itertools.count()

    def barrier(x: Tensor, out: Tensor, *attributes: object) -> Tensor:
        if attributes != ("ring_id", 0):
            return legacy(x, out, *attributes)
        # Through the store, because a script need not have called init_parallel_env.
        store, key = core.create_or_get_global_tcp_store(), f"ring/barrier/{next(count)}"
        if store.add(key, 1) == paddle.distributed.get_world_size():
            store.set(f"{key}/open", "1")
        store.wait(f"{key}/open")
        return out

    paddle._legacy_C_ops.barrier = barrier


def _drop_stream_events() -> None:
    """Remove the stream events that 1F1B and VPP add, as a CPU records none."""
    executor = importlib.import_module("paddle.base.executor")._StandaloneExecutor
    create = executor._create_new_executor

    @functools.wraps(create)
    def drop_and_create(self: PaddleObject) -> PaddleObject:
        jobs = self._plan.job_types()
        for job in jobs if len(jobs) > 1 and paddle.framework.in_pir_mode() else ():
            for op in self._plan.ir_program(job).global_block().ops:  # the executor's own copy
                for name in filter(op.has_attr, ("force_record_event", "events_to_wait")):
                    op.erase_attr(name)
        return create(self)

    executor._create_new_executor = drop_and_create


def _add_halves_directly() -> None:
    """Add a half tensor to an fp32 one without a cast, as a CUDA build does and passes expect."""

    def add_without_cast(total: Value, part: Value, *more: object, **named: object) -> Value:
        result = add(total, part, *more, **named)
        is_traced = isinstance(part, paddle.pir.Value) and part.ndim and total.ndim
        if is_traced and total.dtype == core.DataType.FLOAT32 and part.dtype in _HALVES:
            slot = result.get_defining_op().operand(1)
            if not (cast := slot.source()).is_same(part):
                slot.set_source(part)
                cast.get_defining_op().erase()
        return result

    add = native.replace(paddle._C_ops, "add_", add_without_cast)


def _fuse_linear() -> None:
    """Trace F.linear as linear_v2, as a CUDA build does. Matmul and add give fp32 at O1."""
    if not hasattr(paddle._C_ops, "linear_v2"):  # before Paddle 3.3 both are matmul + add
        return
    unfused = paddle.nn.functional.linear

    @functools.wraps(unfused)
    def linear(x: Value, weight: Value, bias: Value = None, name: str | None = None) -> Value:
        flag = "FLAGS_use_legacy_linear"
        if bias is None or not paddle.framework.in_pir_mode() or paddle.get_flags(flag)[flag]:
            return unfused(x, weight, bias, name)
        return paddle._C_ops.linear_v2(x, weight, bias, False)

    paddle.nn.functional.linear = linear
