"""auto_cast nests, ends with its block, and is the same when a block is recomputed."""

import contextlib

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle.distributed.fleet.utils import recompute

from ampcheck.contracts.bench import contract
from ampcheck.record.recorder import dtype_name

_LISTS = {"custom_white_list": ["softmax"], "custom_black_list": ["matmul_v2", "matmul", "silu"]}


class _Ops:
    """Runs four ops. matmul gets fp32 inputs, softmax and silu a half one, and add one of each."""

    def __init__(self, bench):
        self.bench, self.dtype = bench, bench.case.dtype
        self.full = bench.tensor(np.ones((2, 2)))
        self.half = self.full.astype(bench.half)
        self.usual = self.wanted_at(bench.case.level)
        self.with_lists = ["fp32", self.dtype, "fp32", "fp32"]

    def wanted_at(self, level):
        return [self.dtype, "fp32" if level == "O1" else self.dtype, self.dtype, "fp32"]

    def auto_cast(self, **options):
        defaults = {"level": self.bench.case.level, "dtype": self.bench.half}
        return paddle.amp.auto_cast(**defaults | options)

    def matmul(self):
        return dtype_name(paddle.matmul(self.full, self.full))

    def dtypes(self):
        """Return the dtypes of matmul, softmax, silu and add."""
        results = F.softmax(self.half), F.silu(self.half), self.half + self.full
        return [self.matmul(), *map(dtype_name, results)]


@contract
def test_nested_auto_cast(bench):
    """An inner auto_cast holds within its block, and the outer one holds again after it."""
    ops, level = _Ops(bench), bench.case.level
    other_level = "O1" if level == "O2" else "O2"
    unpromoted = [*ops.usual[:3], ops.dtype if level == "O2" else "fp32"]
    inner_blocks = {
        "custom lists": (_LISTS, ops.with_lists),
        "the other level": ({"level": other_level}, ops.wanted_at(other_level)),
        "use_promote=False": ({"use_promote": False}, unpromoted),
    }
    with ops.auto_cast():
        yield "matmul, softmax, silu and add follow the level", ops.dtypes(), ops.usual
        with ops.auto_cast(enable=False):
            yield "an inner block turns AMP off", ops.matmul(), "fp32"
            with ops.auto_cast():
                yield "a block inside that turns it on again", ops.dtypes(), ops.usual
        yield "AMP is on after a disabled block", ops.dtypes(), ops.usual
        for name, (options, wanted) in inner_blocks.items():
            with ops.auto_cast(**options):
                yield f"an inner block obeys {name}", ops.dtypes(), wanted
            yield f"the outer block holds after one with {name}", ops.dtypes(), ops.usual
        if ops.dtype == "bf16":  # every card that has bf16 has fp16, but not the reverse
            with ops.auto_cast(dtype="float16"):
                yield "an inner block obeys its own dtype", ops.matmul(), "fp16"
            yield "the outer dtype holds after it", ops.dtypes(), ops.usual
        with contextlib.suppress(LookupError), ops.auto_cast(enable=False):
            raise LookupError
        yield "the outer block holds after an exception in an inner one", ops.dtypes(), ops.usual
    yield "AMP is off after the outer block", ops.matmul(), "fp32"
    with ops.auto_cast():
        yield "a later block is not changed by earlier ones", ops.dtypes(), ops.usual


@contract
def test_recomputed_auto_cast(bench):
    """A block is recomputed under the auto_cast of its forward pass, which it may turn off."""
    ops = _Ops(bench)
    outer_blocks = {
        "auto_cast": ({}, ops.dtypes, ops.usual),
        "custom lists": (_LISTS, ops.dtypes, ops.with_lists),
        "a disabled auto_cast": ({"enable": False}, ops.matmul, "fp32"),
    }

    def dtypes_of_passes(options, read, reentrant):
        def block(x):
            dtypes = read()
            with ops.auto_cast(enable=False):
                passes.append([dtypes, ops.matmul()])
                return x * x

        x, passes = bench.tensor(np.ones((2, 2)), requires_grad=True), []
        with ops.auto_cast(**options):
            y = recompute(block, x, use_reentrant=reentrant)
        y.sum().backward()
        return passes

    for reentrant in (True, False):
        for name, (options, read, wanted) in outer_blocks.items():
            claim = f"with use_reentrant={reentrant}, both passes obey {name}"
            yield claim, dtypes_of_passes(options, read, reentrant), [[wanted, "fp32"]] * 2
