"""Solves Laplace's equation with PaddleScience's Solver, in fp16 O1."""

import numpy as np
import paddle
import ppsci

ppsci.utils.misc.set_random_seed(0)
model = ppsci.arch.MLP(("x", "y"), ("u",), num_layers=3, hidden_size=20)
square = ppsci.geometry.Rectangle((0, 0), (1, 1))
loading = {
    "dataset": "NamedArrayDataset",
    "iters_per_epoch": 10,
    "batch_size": 32,
    "sampler": {"name": "BatchSampler", "shuffle": True, "drop_last": True},
    "num_workers": 0,
}
mean_square = ppsci.loss.MSELoss()
inside = ppsci.constraint.InteriorConstraint(
    ppsci.equation.Laplace(dim=2).equations, {"laplace": 0}, square, loading, mean_square
)
edge = ppsci.constraint.BoundaryConstraint(
    {"u": lambda out: out["u"]},
    {"u": lambda points: np.sin(points["x"]) * np.exp(-points["y"])},
    square,
    loading,
    mean_square,
)
ppsci.solver.Solver(
    model,
    {inside.name: inside, edge.name: edge},
    "output",
    paddle.optimizer.Adam(1e-3, parameters=model.parameters()),
    epochs=100,
    iters_per_epoch=loading["iters_per_epoch"],
    use_amp=True,
    amp_level="O1",
).train()
