"""Runs a few ops under auto_cast in many situations, and records the dtypes of their results."""

from typing import Any

import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle.distributed.fleet.utils import recompute

from ampcheck.cases.axes import PADDLE_DTYPES
from ampcheck.cases.case import Case
from ampcheck.record.recorder import dtype_name


def observe(case: Case, meshes: list[Any]) -> dict[str, dict[str, str]]:
    """Return each op's dtype by situation. checks/autocast.py has the expected ones."""
    dtype = PADDLE_DTYPES[case.dtype]
    other = "bfloat16" if case.dtype == "fp16" else "float16"
    full = paddle.ones([2, 2])
    for mesh in meshes:
        if dist.get_rank() in mesh.process_ids:
            full = dist.shard_tensor(full, mesh, [dist.Replicate()] * 2)
    half = full.astype(dtype)
    seen: dict[str, dict[str, str]] = {}

    def note(situation: str, matmul_only: bool = False) -> None:
        outputs = {"matmul": paddle.matmul(full, full)}
        if not matmul_only:
            outputs |= {"softmax": F.softmax(half), "silu": F.silu(half), "add": half + full}
        seen[situation] = {op: dtype_name(output) for op, output in outputs.items()}

    def auto_cast(**options: Any) -> Any:
        return paddle.amp.auto_cast(**{"level": case.level, "dtype": dtype, **options})

    def note_recomputed(situation: str, reentrant: bool, **options: Any) -> None:
        def block(x: Any) -> Any:
            note(situation, matmul_only=options.get("enable") is False)  # the rerun overwrites
            with auto_cast(enable=False):
                note(f"{situation}, disabled inside", matmul_only=True)
                return x * x

        x = full.detach()
        x.stop_gradient = False
        with auto_cast(**options):
            y = recompute(block, x, use_reentrant=reentrant)
        del seen[situation]
        y.sum().backward()

    lists = {"custom_white_list": ["softmax"], "custom_black_list": ["matmul_v2", "matmul", "silu"]}
    with auto_cast():
        note("plain")
        with auto_cast(enable=False):
            note("disabled inside", matmul_only=True)
            with auto_cast():
                note("enabled inside disabled")
        note("after disabled")
        with auto_cast(**lists):
            note("custom lists")
        note("after custom lists")
        with auto_cast(level="O1" if case.level == "O2" else "O2"):
            note("other level")
        note("after other level")
        if case.dtype == "bf16":  # every card that has bf16 has fp16, but not the reverse
            with auto_cast(dtype=other):
                note("other dtype", matmul_only=True)
            note("after other dtype")
        with auto_cast(use_promote=False):
            note("no promotion")
        note("after no promotion")
        try:
            with auto_cast(enable=False):
                raise LookupError
        except LookupError:
            note("after an exception")
    note("outside", matmul_only=True)
    with auto_cast():
        note("entered again")
    for reentrant, name in ((True, "recomputed"), (False, "recomputed without reentry")):
        note_recomputed(name, reentrant)
        note_recomputed(f"{name}, custom lists", reentrant, **lists)
        note_recomputed(f"{name}, disabled", reentrant, enable=False)
    return seen
