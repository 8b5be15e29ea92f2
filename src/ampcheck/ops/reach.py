"""Finds which of the installed Paddle's SPMD rules and AMP list entries the table reaches."""

import warnings

from ampcheck.cpu_half.cuda_kernels import OTHER_ON_CUDA
from ampcheck.ops import rank, table
from ampcheck.ops.trials import OpTrial
from ampcheck.paddle_internals.ops import (
    counting_kernels,
    kernel_name,
    ops_on_amp_lists,
    ops_with_spmd_rule,
)


def measure(_: object) -> dict[str, list[str]]:
    """Run every sample on one rank, and compare the kernels that ran with Paddle's lists."""
    warnings.simplefilter("ignore")
    with counting_kernels() as reached:
        for op, texts in table.OPS.items():
            for text in () if op in OTHER_ON_CUDA else texts:
                sample = table.sample(op, text)
                for precision in ("fp32", "fp16-O2"):
                    plain = ("R",) * (len(sample.inputs) + 1)
                    rank.attempt(OpTrial(sample, (plain,), precision), is_placed=False)
    reached |= {*map(kernel_name, reached)}
    rules, listed = ops_with_spmd_rule(), ops_on_amp_lists()
    lacking = [op for op in rules | listed if not {op, kernel_name(op)} & reached]
    return {"rules": sorted(rules), "listed": sorted(listed), "lacking": sorted(lacking)}
