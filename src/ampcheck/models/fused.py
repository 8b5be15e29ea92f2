"""Fused versions of the language models' layers, with the same weights, as production runs use."""

import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle import nn
from paddle.incubate.nn.functional import fused_rms_norm_ext, fused_rotary_position_embedding

from ampcheck.paddle_internals.ops import operation
from ampcheck.paddle_types import Tensor

FLASH_WIDTH = 8
"""The narrowest head that flash attention takes."""


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    x = x.astype(weight.dtype)
    if hasattr(F, "rms_norm"):
        normed = F.rms_norm(x, weight.shape, weight, epsilon)[0]
    else:  # before Paddle 3.3
        normed = fused_rms_norm_ext(x, weight, epsilon)[0]
    # Paddle gives this op no SPMD rule, so each rank has computed every row.
    return dist.reshard(normed, x.process_mesh, x.placements) if x.is_dist() else normed


def rotated(q: Tensor, k: Tensor, sin: Tensor, cos: Tensor) -> tuple[Tensor, Tensor]:
    """Apply rotary positions.

    The tables are [positions, width], and the first half of each row of `sin` is negated.
    """
    positive, shape = sin.split(2, axis=-1)[1], [1, sin.shape[0], 1, sin.shape[1]]
    sin = paddle.concat([positive, positive], axis=-1)
    results = fused_rotary_position_embedding(
        q, k, sin=sin.reshape(shape), cos=cos.reshape(shape), use_neox_rotary_style=False
    )
    return results[0], results[1]


class FlashAttention(nn.Layer):
    """Causal flash attention, or ring attention if dist.ContextParallel passes a `backend`."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, backend: str | None = None) -> Tensor:
        if backend:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, backend=backend)
        is_narrow = q.shape[-1] < FLASH_WIDTH
        if is_narrow:  # zero padding doubles the width, so rescale the scores
            q, k, v = _with_zeros(q * 2**0.5), _with_zeros(k), _with_zeros(v)
        # Call the op directly: Paddle's wrappers can silently fall back to plain ops, and do on a
        # CPU.
        flash = operation("flash_attn")
        output = flash(q, k, v, None, None, 0.0, True, False, not self.training, "")[0]
        return output[:, :, :, : FLASH_WIDTH // 2] if is_narrow else output


def _with_zeros(x: Tensor) -> Tensor:
    return paddle.concat([x, paddle.zeros_like(x)], axis=-1)


class PlainAttention(nn.Layer):
    """Causal attention from plain ops, with the same tensor layout as FlashAttention."""

    def __init__(self) -> None:
        super().__init__()
        self.softmax = nn.Softmax()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        length, width, group = q.shape[1], q.shape[3], q.shape[2] // k.shape[2]
        q, k, v = q.transpose([0, 2, 1, 3]), k.transpose([0, 2, 1, 3]), v.transpose([0, 2, 1, 3])
        if group > 1:  # stack a group's queries, which share their keys
            q = q.reshape([0, -1, group * length, width])
        scores = paddle.matmul(q, k, transpose_y=True) * width**-0.5 + mask
        output = paddle.matmul(self.softmax(scores), v)
        if group > 1:
            output = output.reshape([0, -1, length, width])
        return output.transpose([0, 2, 1, 3])
