"""The options of ColWiseParallel and RowWiseParallel that the models do not use."""

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.contracts.bench import contract

# Small whole numbers, whose products and sums both half dtypes hold exactly.
_WEIGHT = np.array([[1, 0, 2, -1], [0, 1, -1, 2], [2, -2, 0, 1], [1, 1, 1, 0]], np.float32)
_ROWS = np.array([[[1, 2, 0, -1], [2, 0, 1, 1]], [[0, 1, 1, 2], [-1, 1, 0, 2]]], np.float32)


def _through(bench, plan):
    """Return a planned layer's output under auto_cast, and the gradient of its input."""
    start = paddle.ParamAttr(initializer=paddle.nn.initializer.Assign(_WEIGHT))
    network = paddle.nn.Sequential(("only", paddle.nn.Linear(4, 4, start, bias_attr=False)))
    config = {"mp_config": {"parallelize_plan": {"only": plan}}}
    network, _ = dist.parallelize(network, None, dist.auto_parallel.get_mesh(), config)
    whole = [dist.Replicate()] * 2
    rows = bench.tensor(_ROWS, requires_grad=True)
    with paddle.amp.auto_cast(dtype=bench.half):
        output = network(rows)
    (output.astype("float32") * bench.tensor(_ROWS)).sum().backward()
    return output, dist.reshard(rows.grad, bench.mesh, whole)


@contract(on=["tp2"])
def test_gathering_plans(bench):
    """gather_output and is_input_parallel give whole tensors and gradients."""
    output, gradient = _through(bench, dist.ColWiseParallel(gather_output=True))
    yield "gather_output gives each rank the whole output", output, _ROWS @ _WEIGHT
    yield "gather_output passes the gradient back", gradient, _ROWS @ _WEIGHT.T

    output, gradient = _through(bench, dist.RowWiseParallel(is_input_parallel=False))
    output = dist.reshard(output, bench.mesh, [dist.Replicate()] * 2)
    yield "is_input_parallel=False splits a whole input", output, _ROWS @ _WEIGHT
    yield "is_input_parallel=False passes the gradient back", gradient, _ROWS @ _WEIGHT.T
