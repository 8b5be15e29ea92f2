"""paddle.amp's tools for finding overflows."""

import contextlib
import io
import re

import numpy as np
import paddle
from helpers import (
    refusal,
)
from paddle import nn
from paddle.amp import accuracy_compare, debugging

from ampcheck.contracts.bench import contract


@contract
def test_operator_statistics(bench):
    """collect_operator_stats counts the calls in each dtype."""
    full = paddle.ones([1, 1])
    for _ in range(2):  # The second count starts afresh.
        with (
            contextlib.redirect_stdout(printed := io.StringIO()),
            debugging.collect_operator_stats(),
        ):
            paddle.matmul(full, full)
            with paddle.amp.auto_cast(dtype=bench.half):
                paddle.matmul(paddle.matmul(full, full), full)
    rows = [line for line in printed.getvalue().splitlines() if "matmul" in line]
    wanted = [2 * (bench.case.dtype == half) for half in ("fp16", "bf16")] + [1, 0]
    counts = [list(map(int, re.findall(r"\|\s*(\d+)", row))) for row in rows]
    yield "collect_operator_stats counts the calls in each dtype", counts, [wanted]


class _Logarithm(nn.Layer):
    @debugging.check_layer_numerics
    def forward(self, x):
        return paddle.log(x)


@contract(on=["single"])
def test_numerics_checkers(bench):
    """The checkers find a NaN while they are on, and only then.

    Checkers that abort are tested on CPU only, since on a GPU they end the process.
    """
    values, mode = (
        paddle.to_tensor([np.nan, np.inf, -np.inf, 0, 0, 0], "float32"),
        debugging.DebugMode,
    )
    yield (
        "check_numerics counts NaN, inf and 0",
        debugging.check_numerics(values, "op", "x", mode.CHECK_NAN_INF)[0],
        [1, 2, 3],
    )
    good, bad = paddle.to_tensor([1.0, 4.0]), paddle.to_tensor([1.0, -1.0])
    yield (
        "check_numerics gives max, min and mean",
        debugging.check_numerics(good, "op", "x")[1],
        [4, 1, 2.5],
    )
    if paddle.get_device() != "cpu":
        return
    try:
        seen = []
        for is_on in (True, False):
            debugging.enable_tensor_checker(debugging.TensorCheckerConfig(is_on))
            seen += [refusal(paddle.log, good), refusal(paddle.log, bad)]
            debugging.disable_tensor_checker()
            seen.append(refusal(paddle.log, bad))
        yield (
            "the checker stops at a NaN while it is on",
            seen,
            ["accepted", "refused", *["accepted"] * 4],
        )
        config, seen = debugging.TensorCheckerConfig(True, debug_step=[0, 2]), []
        for _ in range(3):
            debugging.enable_tensor_checker(config)
            seen.append(refusal(paddle.log, bad))
        yield "the checker obeys debug_step", seen, ["refused", "refused", "accepted"]
        seen = [refusal(_Logarithm(), good), refusal(paddle.log, bad), refusal(_Logarithm(), bad)]
        yield (
            "check_layer_numerics checks only its layer",
            seen,
            ["accepted", "accepted", "refused"],
        )
    finally:
        debugging.disable_tensor_checker()


@contract
def test_compared_dumps(bench):
    """compare_accuracy pairs calls in order, and marks overflows.

    This calls only the part that compares. The rest writes a spreadsheet.
    """

    def dump(dtype, *tensors):
        return accuracy_compare.parse_lines([
            f"[PRECISION] [device=gpu:0] [op=matmul] [tensor={name}] [dtype={dtype}], numel=4, "
            f"num_nan=0, num_inf={infinite}, num_zero=1, max={top}, min=-1.0, mean=0.5"
            for name, top, infinite in tensors
        ])  # fmt: skip

    full = dump(
        "fp32", ("a", 2.0, 0), ("a", 4.0, 0), ("b", 7e4, 0), ("c", 1.0, 0), ("d@GRAD", 1.0, 0)
    )
    half = dump(
        "fp16",
        ("a.cast_fp16", 2.0, 0),
        ("a", 2.0, 0),
        ("b", 1.0, 0),
        ("c", 1.0, 1),
        ("d@GRAD", 3.0, 0),
    )
    rows = accuracy_compare.merge_tensor_info_list(full, half, 1.0)
    yield "calls are paired in order", [row.fp32_div_fp16_max_value for row in rows[:2]], [1, 0.5]
    yield (
        "overflows and wrong gradients are marked",
        [row.is_normal for row in rows],
        [True] * 2 + [False] * 3,
    )
    rows = accuracy_compare.merge_tensor_info_list(full, None, 2.0**17)
    yield (
        "an fp32 dump alone shows what would overflow",
        [row.is_normal for row in rows],
        [True, True, False, True, False],
    )
