"""A mixture of experts with top-1 routing, where each expert sees only its own rows.

A rounding error can send a row to another expert.
"""

import paddle
from paddle import nn

from ampcheck.models.api import BuildOptions, Model, Plan
from ampcheck.models.tasks import CLASSES, ROWS, WIDTH, pattern_batch
from ampcheck.paddle_types import Layer, Tensor

EXPERTS = 2


def _expert() -> Layer:
    up, down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, CLASSES)
    return nn.Sequential(("up", up), ("activation", nn.ReLU()), ("down", down))


class TopOneMixture(nn.Layer):
    def __init__(self, options: BuildOptions) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.LayerList(_expert() for _ in range(EXPERTS))

    def forward(self, x: Tensor) -> Tensor:
        gates = nn.functional.softmax(self.router(x).astype("float32"))
        chosen, mixed = gates.argmax(-1), paddle.zeros([x.shape[0], CLASSES])
        for index, expert in enumerate(self.experts):
            rows = paddle.nonzero(chosen == index).flatten()
            gate = paddle.gather(gates, rows)[:, index : index + 1]
            output = expert(paddle.gather(x, rows)).astype("float32")
            mixed = paddle.index_add(mixed, rows, 0, output * gate)
        return mixed


model = Model(
    "hardroute",
    TopOneMixture,
    lambda rng: pattern_batch(rng, (4 * ROWS,), WIDTH),
    nn.functional.cross_entropy,
    Plan(columns=["experts.*.up"], rows=["experts.*.down"]),
)
