"""The language models' parts as production runs compute them: the same weights, in fused ops."""

from typing import Any

import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle import nn
from paddle.incubate.nn.functional import fused_rms_norm_ext, fused_rotary_position_embedding

from ampcheck import paddle_internals

FLASH_WIDTH = 8
"""The narrowest head that flash attention takes."""


def rms_norm(x: Any, weight: Any, epsilon: float) -> Any:
    x = x.astype(weight.dtype)
    if hasattr(F, "rms_norm"):
        normed = F.rms_norm(x, weight.shape, weight, epsilon)[0]
    else:  # before Paddle 3.3
        normed = fused_rms_norm_ext(x, weight, epsilon)[0]
    # Paddle gives this op no SPMD rule, so each rank has computed every row.
    return dist.reshard(normed, x.process_mesh, x.placements) if x.is_dist() else normed


def rotated(q: Any, k: Any, sin: Any, cos: Any) -> tuple[Any, Any]:
    """The tables are [positions, width], and the first half of each row of `sin` is negated."""
    positive, shape = sin.split(2, axis=-1)[1], [1, sin.shape[0], 1, sin.shape[1]]
    sin = paddle.concat([positive, positive], axis=-1)
    turned = fused_rotary_position_embedding(
        q, k, sin=sin.reshape(shape), cos=cos.reshape(shape), use_neox_rotary_style=False
    )
    return turned[0], turned[1]


class FlashAttention(nn.Layer):
    """Causal. With dist.ContextParallel's `backend` it is ring attention."""

    def forward(self, q: Any, k: Any, v: Any, backend: str | None = None) -> Any:
        if backend:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, backend=backend)
        is_narrow = q.shape[-1] < FLASH_WIDTH
        if is_narrow:  # the factor undoes what twice the width does to the scale of the scores
            q, k, v = _with_zeros(q * 2**0.5), _with_zeros(k), _with_zeros(v)
        # Paddle's own wrappers fall back to plain ops without a word, as they do on a CPU.
        flash = paddle_internals.operation("flash_attn")
        mixed = flash(q, k, v, None, None, 0.0, True, False, not self.training, "")[0]
        return mixed[:, :, :, : FLASH_WIDTH // 2] if is_narrow else mixed


def _with_zeros(x: Any) -> Any:
    return paddle.concat([x, paddle.zeros_like(x)], axis=-1)


class PlainAttention(nn.Layer):
    """Causal, like FlashAttention, and with the same layout of its tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.softmax = nn.Softmax()

    def forward(self, q: Any, k: Any, v: Any, mask: Any) -> Any:
        length, width, group = q.shape[1], q.shape[3], q.shape[2] // k.shape[2]
        q, k, v = q.transpose([0, 2, 1, 3]), k.transpose([0, 2, 1, 3]), v.transpose([0, 2, 1, 3])
        if group > 1:  # a group's queries, one after another, share their keys
            q = q.reshape([0, -1, group * length, width])
        scores = paddle.matmul(q, k, transpose_y=True) * width**-0.5 + mask
        mixed = paddle.matmul(self.softmax(scores), v)
        if group > 1:
            mixed = mixed.reshape([0, -1, length, width])
        return mixed.transpose([0, 2, 1, 3])
