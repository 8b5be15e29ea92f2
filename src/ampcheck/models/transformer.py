"""The parts that the language models share."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ampcheck.models.api import BuildOptions
from ampcheck.models.tasks import SEQUENCE, WIDTH, widened

HEADS = 4
HEAD_WIDTH = WIDTH // HEADS
LEARNING_RATE = 0.006
"""At 0.01 the Llama and its kin turn unstable on some seeds, and magnify every rounding."""


class RMSNorm(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.weight = self.create_parameter([WIDTH], default_initializer=nn.initializer.Constant(1))

    def forward(self, x: Any) -> Any:
        with paddle.amp.auto_cast(False):
            x = widened(x)
            x = x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        return x.astype(self.weight.dtype) * self.weight


class Attention(nn.Layer):
    """Causal. One projection holds, for each key-value head, its queries, key and value."""

    def __init__(self, kv_heads: int = HEADS, bias: bool = False, rotary: bool = True) -> None:
        super().__init__()
        self.kv_heads, self.group, self.rotary = kv_heads, HEADS // kv_heads, rotary
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * kv_heads) * HEAD_WIDTH, bias_attr=bias)
        self.softmax = nn.Softmax()
        self.out = nn.Linear(WIDTH, WIDTH, bias_attr=bias and not rotary)
        future = np.triu(np.full((SEQUENCE, SEQUENCE), -1e4), 1)
        constants = {"mask": np.tile(future, (self.group, 1))}
        if rotary:
            angles = np.outer(
                np.arange(SEQUENCE), 100 ** -np.linspace(0, 1, HEAD_WIDTH // 2, False)
            )
            constants["cos"] = np.hstack([np.cos(angles), np.cos(angles)])
            constants["sin"] = np.hstack([-np.sin(angles), np.sin(angles)])
        for name, value in constants.items():
            self.register_buffer(name, paddle.to_tensor(value, "float32"), persistable=False)

    def forward(self, x: Any) -> Any:
        heads = self.qkv(x).reshape([0, 0, self.kv_heads, self.group + 2, HEAD_WIDTH])
        heads = heads.transpose([0, 2, 3, 1, 4])
        stacked = [0, 0, -1, HEAD_WIDTH]  # a group's queries, one after another, share their keys
        positioned, v = heads.split([self.group + 1, 1], axis=2)
        if self.rotary:
            first, second = positioned.split(2, axis=-1)
            positioned = positioned * self.cos + paddle.concat([second, first], axis=-1) * self.sin
        q, k = positioned.reshape(stacked).split([self.group * SEQUENCE, SEQUENCE], axis=2)
        scores = paddle.matmul(q, k, transpose_y=True) * HEAD_WIDTH**-0.5 + self.mask
        mixed = paddle.matmul(self.softmax(scores), v.reshape(stacked))
        mixed = mixed.reshape([0, 0, self.group, SEQUENCE, HEAD_WIDTH]).transpose([0, 3, 1, 2, 4])
        return self.out(mixed.reshape([0, 0, WIDTH]))


class SwiGLU(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(WIDTH, 2 * WIDTH, bias_attr=False)
        self.activation = nn.Silu()
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias_attr=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias_attr=False)

    def forward(self, x: Any) -> Any:
        return self.down(self.activation(self.gate(x)) * self.up(x))


class Block(nn.Layer):
    def __init__(self, norm: Callable[[], Any], attention: Any, mlp: Any, dropout: float) -> None:
        super().__init__()
        self.attention_norm, self.attention = norm(), attention
        self.mlp_norm, self.mlp = norm(), mlp
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Any) -> Any:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Logits(nn.Layer):
    """Its weight is shaped like the embedding's, so that the two can be one."""

    def __init__(self, vocab_size: int, shared: Any | None) -> None:
        super().__init__()
        self.weight = self.create_parameter([vocab_size, WIDTH]) if shared is None else shared

    def forward(self, x: Any) -> Any:
        return paddle.matmul(x, self.weight, transpose_y=True)


def language_model(options: BuildOptions, norm: Callable[[], Any], block: Callable[[], Any]) -> Any:
    embed = nn.Embedding(options.vocab_size, WIDTH)
    return nn.Sequential(
        ("embed", embed),
        *[(f"block{i}", block()) for i in range(options.depth)],
        ("norm", norm()),
        ("head", Logits(options.vocab_size, embed.weight if options.tied else None)),
    )
