"""The layers that the language models share."""

from collections.abc import Callable

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from ampcheck.models import fused
from ampcheck.models.api import BuildOptions
from ampcheck.models.tasks import SEQUENCE, WIDTH, widened
from ampcheck.paddle_types import Layer, Tensor

HEADS = 4
LORA_RANK = 4
LEARNING_RATE = 0.006
"""At 0.01 the Llama variants become unstable on some seeds, which magnifies rounding errors."""


class LoraLinear(nn.Linear):
    """A Linear with a LoRA adapter. Neither matrix starts at zero, so that both get gradients."""

    def __init__(self, inputs: int, outputs: int, bias_attr: bool) -> None:
        super().__init__(inputs, outputs, bias_attr=bias_attr)
        self.lora_a = nn.Linear(inputs, LORA_RANK, bias_attr=False)
        self.lora_b = nn.Linear(LORA_RANK, outputs, bias_attr=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias) + self.lora_b(self.lora_a(x)) * 0.5


def _linear_class(options: BuildOptions) -> type[Layer]:
    return LoraLinear if "withlora" in options.features else nn.Linear


class RMSNorm(nn.Layer):
    def __init__(self, options: BuildOptions) -> None:
        super().__init__()
        self.is_fused = "fusedrms" in options.features
        self.weight = self.create_parameter([WIDTH], default_initializer=nn.initializer.Constant(1))

    def forward(self, x: Tensor) -> Tensor:
        with paddle.amp.auto_cast(False):
            if self.is_fused:
                return fused.rms_norm(x, self.weight, 1e-6)
            x = widened(x)
            x = x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        return x.astype(self.weight.dtype) * self.weight


class Attention(nn.Layer):
    """Causal attention. One projection holds the queries, key and value of each key-value head."""

    def __init__(
        self,
        options: BuildOptions,
        kv_heads: int = HEADS,
        bias: bool = False,
        rotary: bool = True,
        heads: int = HEADS,
        length: int = SEQUENCE,
    ) -> None:
        super().__init__()
        self.kv_heads, self.group, self.rotary = kv_heads, heads // kv_heads, rotary
        self.length, self.width = length, WIDTH // heads
        self.qkv = _linear_class(options)(
            WIDTH, (heads + 2 * kv_heads) * self.width, bias_attr=bias
        )
        self._add_core(options)
        self.out = nn.Linear(WIDTH, WIDTH, bias_attr=bias and not rotary)
        future = np.triu(np.full((length, length), -1e4), 1)
        # Flash attention needs no mask, and static graphs reject an unused buffer (the known bug
        # static-rejects-unused-buffer).
        is_unmasked = {"static", "flashattn"} <= options.features
        constants = {} if is_unmasked else {"mask": np.tile(future, (self.group, 1))}
        if rotary:
            angles = np.outer(np.arange(length), 100 ** -np.linspace(0, 1, self.width // 2, False))
            constants["cos"] = np.hstack([np.cos(angles), np.cos(angles)])
            constants["sin"] = np.hstack([-np.sin(angles), np.sin(angles)])
        for name, value in constants.items():
            self.register_buffer(name, paddle.to_tensor(value, "float32"), persistable=False)

    def _add_core(self, options: BuildOptions) -> None:
        self.softmax = nn.Softmax()

    def forward(self, x: Tensor) -> Tensor:
        length, width = self.length, self.width
        heads = self.qkv(x).reshape([0, 0, self.kv_heads, self.group + 2, width])
        heads = heads.transpose([0, 2, 3, 1, 4])
        stacked = [0, 0, -1, width]  # stack a group's queries, which share their keys
        positioned, v = heads.split([self.group + 1, 1], axis=2)
        if self.rotary:
            positioned = _rotated(positioned, self.sin, self.cos)
        q, k = positioned.reshape(stacked).split([self.group * length, length], axis=2)
        scores = paddle.matmul(q, k, transpose_y=True) * width**-0.5 + self.mask
        mixed = paddle.matmul(self.softmax(scores), v.reshape(stacked))
        mixed = mixed.reshape([0, 0, self.group, length, width]).transpose([0, 3, 1, 2, 4])
        return self.out(mixed.reshape([0, 0, WIDTH]))


class HeadwiseAttention(Attention):
    """Attention on [rows, positions, heads, width], the layout of fused ops and Paddle's plans."""

    def _add_core(self, options: BuildOptions) -> None:
        self.has_fused_rotation = "fusedrope" in options.features
        self.is_flash = "flashattn" in options.features
        self.core = fused.FlashAttention() if self.is_flash else fused.PlainAttention()

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).reshape([0, 0, self.kv_heads, (self.group + 2) * self.width])
        q, k, v = heads.split([self.group * self.width, self.width, self.width], axis=3)
        if self.group > 1:
            q = q.reshape([0, 0, self.kv_heads * self.group, self.width])
        if self.has_fused_rotation:
            q, k = fused.rotated(q, k, self.sin, self.cos)
        elif self.rotary:
            sin, cos = self.sin.unsqueeze(1), self.cos.unsqueeze(1)
            q, k = _rotated(q, sin, cos), _rotated(k, sin, cos)
        mixed = self.core(q, k, v) if self.is_flash else self.core(q, k, v, mask=self.mask)
        return self.out(mixed.reshape([0, 0, WIDTH]))


def rotary_attention(options: BuildOptions, kv_heads: int = HEADS, bias: bool = False) -> Layer:
    is_headwise = options.cp > 1 or options.features & {"flashattn", "fusedrope"}
    return (HeadwiseAttention if is_headwise else Attention)(options, kv_heads, bias)


def _rotated(x: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
    first, second = x.split(2, axis=-1)
    return x * cos + paddle.concat([second, first], axis=-1) * sin


class SwiGLU(nn.Layer):
    def __init__(self, options: BuildOptions) -> None:
        super().__init__()
        self.is_fused = "fusedffn" in options.features
        self.gate = nn.Linear(WIDTH, 2 * WIDTH, bias_attr=False)
        self.activation = nn.Silu()
        self.up = _linear_class(options)(WIDTH, 2 * WIDTH, bias_attr=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias_attr=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.is_fused:
            return self.down(paddle.incubate.nn.functional.swiglu(self.gate(x), self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))


class Block(nn.Layer):
    def __init__(
        self, norm: Callable[[], Layer], attention: Layer, mlp: Layer, dropout: float
    ) -> None:
        super().__init__()
        self.attention_norm, self.attention = norm(), attention
        self.mlp_norm, self.mlp = norm(), mlp
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Logits(nn.Layer):
    """The output layer. Its weight has the embedding's shape, so that the two can be tied."""

    def __init__(
        self, vocab_size: int, shared: Tensor | None, transposes_first: bool = False
    ) -> None:
        super().__init__()
        self.transposes_first = transposes_first
        self.weight = self.create_parameter([vocab_size, WIDTH]) if shared is None else shared

    def forward(self, x: Tensor) -> Tensor:
        if self.transposes_first:  # splitbackward matches only Linear-style matmuls
            return paddle.matmul(x, self.weight.transpose([1, 0]))
        return paddle.matmul(x, self.weight, transpose_y=True)


def language_model(
    options: BuildOptions,
    attention: Callable[[BuildOptions], Layer] = rotary_attention,
    mlp: Callable[[BuildOptions], Layer] = SwiGLU,
) -> Layer:
    """Build a Llama, or a variant of it with another attention or MLP."""

    def block() -> Layer:
        return Block(lambda: RMSNorm(options), attention(options), mlp(options), options.dropout)

    embed = nn.Embedding(options.vocab_size, WIDTH)
    shared = embed.weight if options.tied else None
    network = nn.Sequential(
        ("embed", embed),
        *[(f"block{i}", block()) for i in range(options.depth)],
        ("norm", RMSNorm(options)),
        ("head", Logits(options.vocab_size, shared, "splitbackward" in options.features)),
    )
    for name, parameter in network.named_parameters() if "withlora" in options.features else ():
        parameter.trainable = ".lora_" in name or name.startswith("head.")
    return network
