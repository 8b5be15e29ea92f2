"""Lists, wraps and counts Paddle's ops."""

import contextlib
from collections.abc import Iterator

import paddle

from ampcheck.paddle_internals.lookup import Wrapper, private, wrapped
from ampcheck.paddle_types import Function


def operation(name: str) -> Function:
    """Return an op from Paddle's generated bindings."""
    function: Function = private(paddle, f"_C_ops.{name}")
    return function


def operations() -> dict[str, Function]:
    """Return all of those ops by name."""
    return {name: operation(name) for name in private(paddle, "_C_ops.__all__")}


def wrapped_operation(name: str, wrapper: Wrapper) -> contextlib.AbstractContextManager[None]:
    """Wrap an op during the block. An op that this version lacks is skipped."""
    ops = private(paddle, "_C_ops")
    return wrapped(ops, name, wrapper) if hasattr(ops, name) else contextlib.nullcontext()


@contextlib.contextmanager
def counting_kernels() -> Iterator[set[str]]:
    """Yield a set that, after the block, holds every op whose kernel ran."""
    ran: set[str] = set()
    paddle.amp.debugging.enable_operator_stats_collection()
    try:
        yield ran
    finally:
        ran.update(private(paddle, "base.core.get_low_precision_op_list")())
        paddle.set_flags({"FLAGS_low_precision_op_list": 0})


def ops_with_spmd_rule() -> set[str]:
    core = private(paddle, "base.core")
    names = {*private(core, "_get_registered_phi_kernels")(), *dir(private(paddle, "_C_ops"))}
    return set(filter(private(core, "contains_spmd_rule"), names))


def ops_on_amp_lists() -> set[str]:
    tables = (paddle.amp.white_list(), paddle.amp.black_list())
    return {op for table in tables for levels in table.values() for op in levels["O1"]}


def kernel_name(op: str) -> str:
    """Translate a Paddle 2 op name, such as "matmul_v2", which lists and statistics still use."""
    name = str(private(paddle, "base.core._get_phi_kernel_name")(op))
    return op if name == "deprecated" else name
