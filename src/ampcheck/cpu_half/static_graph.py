"""What `dist.to_static` needs and the CPU wheel lacks: rings, send and recv, and fused linear."""

import ctypes
import functools
import importlib
import os
from typing import Any

import paddle
from paddle.base import core


def install() -> None:
    groups = importlib.import_module("paddle.distributed.auto_parallel.static.process_group")
    groups.ProcessGroup.instantiate = _instantiate_ring
    _route_world_barrier()
    _lower_messages_before_running()
    _fuse_linear()


def _instantiate_ring(group: Any) -> None:
    """Gloo in place of NCCL. Disjoint groups can have the same id, so the key names the ranks."""
    rank = paddle.distributed.get_rank()
    if not group._is_instantiate and group.nranks > 1 and rank in group.ranks:
        key = f"ring/{group.id}/{'-'.join(map(str, group.ranks))}"
        store = core.create_or_get_global_tcp_store()
        core.CommContextManager.create_gloo_comm_context(
            store, key, group.local_rank(rank), group.nranks
        )
        ctypes.CDLL(None).cpu_half_add_ring(group.id, os.fsencode(key))
    group._is_instantiate = True


def _route_world_barrier() -> None:
    """The legacy barrier op finds no communicator on a CPU. Ring 0 is the world."""
    legacy = paddle._legacy_C_ops.barrier

    def barrier(x: Any, out: Any, *attributes: Any) -> Any:
        if attributes != ("ring_id", 0):
            return legacy(x, out, *attributes)
        paddle.distributed.barrier()
        return out

    paddle._legacy_C_ops.barrier = barrier


def _lower_messages_before_running() -> None:
    """The executor runs copies of the programs, so all of Paddle's passes see the GPU's ops."""
    executor = importlib.import_module("paddle.base.executor")._StandaloneExecutor
    create = executor._create_new_executor

    @functools.wraps(create)
    def lower_and_create(self: Any) -> Any:
        if paddle.framework.in_pir_mode():
            for job_type in self._plan.job_types():
                _lower_messages(self._plan.ir_program(job_type))
        return create(self)

    executor._create_new_executor = lower_and_create


def _lower_messages(program: Any) -> None:
    """send_v2 and recv_v2 have no working CPU kernels; p_send and p_recv do the same job."""
    for op in program.global_block().ops:
        if op.name() not in ("pd_op.send_v2", "pd_op.recv_v2"):
            continue
        attributes = op.attrs()
        ring, peer, is_dynamic = (attributes[key] for key in ("ring_id", "peer", "dynamic_shape"))
        with paddle.static.program_guard(program):
            paddle.pir.set_insertion_point(op)
            if op.name() == "pd_op.send_v2":
                paddle._C_ops.p_send(op.operand_source(0), ring, peer, is_dynamic)
            else:
                old = op.result(0)
                new = paddle._C_ops.p_recv(ring, peer, old.dtype, old.shape, is_dynamic)
                old.replace_all_uses_with(new)
        op.erase()


def _fuse_linear() -> None:
    """A CUDA build traces F.linear as linear_v2. The CPU's matmul + add gives fp32 under O1."""
    unfused = paddle.nn.functional.linear

    @functools.wraps(unfused)
    def linear(x: Any, weight: Any, bias: Any = None, name: str | None = None) -> Any:
        flag = "FLAGS_use_legacy_linear"
        if bias is None or not paddle.framework.in_pir_mode() or paddle.get_flags(flag)[flag]:
            return unfused(x, weight, bias, name)
        return paddle._C_ops.linear_v2(x, weight, bias, False)

    paddle.nn.functional.linear = linear
