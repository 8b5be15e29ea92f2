"""A typical fine-tuning setup: an encoder with dict batches, a mask, dropout and its own loss.

It trains with AdamW at 3e-4, epsilon 1e-8, a warm-up and clipping. Some parameters are frozen,
unused, excluded from clipping, or have a lower learning rate.
"""

import numpy as np
import paddle
from paddle import nn

from ampcheck.models.api import IGNORED_LABEL, BuildOptions, Model, Plan
from ampcheck.models.tasks import ROWS, SEQUENCE, VOCAB_SIZE, WIDTH, token_batch
from ampcheck.paddle_types import Array, Layer, Optimizer, Scaler, Tensor


class Tagger(nn.Layer):
    def __init__(self, options: BuildOptions) -> None:
        super().__init__()
        slow, frozen = paddle.ParamAttr(learning_rate=0.1), paddle.ParamAttr(trainable=False)
        self.words = nn.Embedding(VOCAB_SIZE, WIDTH, weight_attr=slow)
        self.positions = nn.Embedding(SEQUENCE, WIDTH, weight_attr=frozen)
        self.blocks = nn.LayerList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH) for _ in range(options.depth)
        )
        self.pooler = nn.Linear(WIDTH, WIDTH)  # never called, as in BERT for tagging
        self.head = nn.Linear(WIDTH, VOCAB_SIZE, bias_attr=paddle.ParamAttr(need_clip=False))

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        hidden = self.words(input_ids) + self.positions(paddle.arange(SEQUENCE))
        mask = (1 - attention_mask.unsqueeze([1, 2]).astype(hidden.dtype)) * -1e4
        for block in self.blocks:
            hidden = block(hidden, mask)
        logits = self.head(hidden)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def batch(rng: np.random.Generator) -> dict[str, Array]:
    tokens, labels = token_batch(rng)
    mask = np.arange(SEQUENCE) < rng.integers(SEQUENCE // 2, SEQUENCE, (ROWS, 1), endpoint=True)
    return {
        "input_ids": tokens * mask,
        "attention_mask": mask.astype("int64"),
        "labels": np.where(mask, labels, IGNORED_LABEL),
    }


def optimizer(network: Layer) -> Optimizer:
    matrices = {parameter.name for parameter in network.parameters() if parameter.ndim > 1}
    return paddle.optimizer.AdamW(
        paddle.optimizer.lr.LinearWarmup(3e-4, 4, 0.0, 3e-4),
        epsilon=1e-8,
        parameters=network.parameters(),
        apply_decay_param_fun=matrices.__contains__,
        grad_clip=nn.ClipGradByGlobalNorm(1.0),
    )


def scaler() -> Scaler:
    return paddle.amp.GradScaler(init_loss_scaling=2.0**12, incr_every_n_steps=8)


PLAN = Plan(
    blocks="blocks.*",
    columns=[
        "blocks.*.self_attn.q_proj",
        "blocks.*.self_attn.k_proj",
        "blocks.*.self_attn.v_proj",
        "blocks.*.linear1",
    ],
    rows=["blocks.*.self_attn.out_proj", "blocks.*.linear2"],
)
model = Model("finetune", Tagger, batch, plan=PLAN, optimizer=optimizer, scaler=scaler)
