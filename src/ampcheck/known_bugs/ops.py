"""Which calls of which ops meet the bugs in ops.toml, and how those show."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from ampcheck.record.op_calls import OpCall

SIGNS: dict[str, Any] = {}
"""No training case meets these bugs."""


@dataclass(frozen=True)
class OpSign:
    ops: tuple[str, ...]
    """Empty for a bug of reshard that any op can meet."""
    holds: Callable[[OpCall], bool]
    shows: tuple[str, ...]
    """Kinds of fault, each with its pass, such as "backward/value"."""
    is_fatal: bool = False
    """It can kill the ranks, leave them waiting or spoil their memory, and so show at any point."""
    versions: str = ""
    """For a call that reaches the bug in only some of the releases that have it."""
    reads_stray_memory: bool = False
    """Its gradients come from memory that is not the tensor's, so no value of theirs repeats."""

    def hits(self, call: OpCall) -> bool:
        return (not self.ops or call.op in self.ops) and bool(self.holds(call))

    def explains(self, call: OpCall, kind: str, where: str) -> bool:
        is_own_kind = self.is_fatal or f"{where}/{kind}" in self.shows
        return is_own_kind and kind not in ("refused", "reference", "empty") and self.hits(call)

    def varies_in(self, kind: str, where: str) -> bool:
        """Whether this kind of fault differs from run to run, so that it cannot be recorded."""
        if self.is_fatal:
            return kind in ("died", "hung")
        return self.reads_stray_memory and (where, kind) == ("backward", "value")


def _sign(
    ops: str, holds: Callable[[OpCall], bool], forward: str = "", backward: str = ""
) -> OpSign:
    shows = [f"forward/{kind}" for kind in forward.split()]
    shows += [f"backward/{kind}" for kind in backward.split()]
    return OpSign(tuple(ops.split()), holds, tuple(shows))


def _stray(ops: str, holds: Callable[[OpCall], bool], backward: str) -> OpSign:
    return replace(_sign(ops, holds, backward=backward), reads_stray_memory=True)


def _fatal(ops: str, holds: Callable[[OpCall], bool]) -> OpSign:
    return OpSign(tuple(ops.split()), holds, (), is_fatal=True)


def _words(call: OpCall) -> list[str]:
    """Every placement in play, with the one that a reshard asks for."""
    asked = [f"S{dim}" for dim in re.findall(r"Shard\((\d)\)", call.expression)]
    return [*(word for one in call.tensors for word in one.placements), *call.gradient, *asked]


def _is_split(call: OpCall) -> bool:
    return any(word[0] == "S" for word in _words(call))


def _is_uneven(call: OpCall) -> bool:
    return any(tensor.splits_unevenly() for tensor in call.tensors)


def _has_odd_size(call: OpCall) -> bool:
    return any(size > 1 and size % 2 for tensor in call.tensors for size in tensor.shape)


def _gradient_splits(call: OpCall, first: int = 0) -> bool:
    return any(word[0] == "S" and int(word[1:]) >= first for word in call.gradient)


def _gradient_is_partial(call: OpCall) -> bool:
    return "Psum" in call.gradient


def _axes(call: OpCall, position: int, default: int | None = None) -> list[int]:
    """Empty for all of them, as `Placed.splits` takes it."""
    axis = call.argument(position, "axis", default)
    return [] if axis is None else list(axis) if isinstance(axis, Iterable) else [axis]


def _splits_axis(position: int, default: int | None = None) -> Callable[[OpCall], bool]:
    return lambda call: call.x.splits(*_axes(call, position, default))


def _is_p_norm_of_shards(call: OpCall) -> bool:
    axes = _axes(call, 2)
    return call.argument(1, "p") != 1 and len(axes) < 2 and call.x.splits(*axes)


def _averages_into_shards(call: OpCall) -> bool:
    # The rules of concat and stack split their inputs of their own accord.
    return "Pavg" in _words(call) and (_is_split(call) or call.op in ("concat", "stack"))


def _channel_dim(call: OpCall) -> int:
    return len(call.x.shape) - 1 if str(call.named.get("data_format")).endswith("C") else 1


def _splits_the_image(call: OpCall) -> bool:
    x, filters = call.tensors[:2]
    dims = range(1, len(x.shape))
    in_x = x.splits(*(dim for dim in dims if dim != _channel_dim(call)))
    return in_x or filters.splits(*dims[1:]) or _gradient_splits(call, 2)


def _groups(call: OpCall) -> int:
    return int(call.argument(6, "groups", 1))


def _is_depthwise(call: OpCall) -> bool:
    return _groups(call) > 1 and call.tensors[1].shape[1] == 1


def _splits_groups(call: OpCall) -> bool:
    return _groups(call) > 1 and (
        call.x.splits(_channel_dim(call)) or call.tensors[1].splits() or "S1" in call.gradient
    )


def _flatten_moves(call: OpCall) -> bool:
    """Whether x is placed otherwise than its gradient is once that is reshaped."""
    start, stop = call.argument(1, "start_axis", 0), call.argument(2, "stop_axis", -1)
    first, last = (dim % len(call.x.shape) for dim in (start, stop))
    inner = range(first + 1, last + 1)
    return bool(inner and call.x.splits(*inner)) or call.x.splits_unevenly() or _regradient(call)


def _regradient(call: OpCall) -> bool:
    """Whether the gradient may be split otherwise than the output is."""
    return bool(call.gradient) and _is_split(call)


def _pads_a_split_dim(call: OpCall) -> bool:
    pads = call.argument(1, "pad")
    if not isinstance(pads, list) or len(pads) != 2 * len(call.x.shape):
        return False
    return any(width and call.x.splits(at // 2) for at, width in enumerate(pads))


def _broadcasts(call: OpCall) -> bool:
    return len({len(tensor.shape) for tensor in call.tensors}) > 1


def _moves_uneven_shards(call: OpCall) -> bool:
    shards = {word for word in _words(call) if word[0] == "S"}
    return _has_odd_size(call) and len(shards) > 1


def _concat_moves_uneven_shards(call: OpCall) -> bool:
    """Its rule moves a split of the joined axis to another dim."""
    (axis,) = _axes(call, 1, 0)
    is_odd = _has_odd_size(call) or sum(x.shape[axis] for x in call.tensors) % 2 == 1
    in_gradient = f"S{axis % len(call.x.shape)}" in call.gradient
    return (is_odd and in_gradient) or any(x.splits_unevenly(axis) for x in call.tensors)


def _squeezes_a_shard(call: OpCall) -> bool:
    short = [dim for dim, size in enumerate(call.x.shape) if size < 2 * max(call.x.mesh, default=0)]
    return not _axes(call, 1) and bool(short) and call.x.splits(*short)


def _scans_flattened_shards(call: OpCall) -> bool:
    is_moved = call.x.splits(-1) or call.x.splits_unevenly() or (call.x.splits() and call.gradient)
    return not _axes(call, 1) and bool(is_moved)


_CONVS = "F.conv1d F.conv2d F.conv3d F.conv2d_transpose"
_ATTENTION = "F.scaled_dot_product_attention F.flash_attention.flash_attention"
_BAD_SHAPE = "shape missing raised"

OP_SIGNS: dict[str, list[OpSign]] = {
    "norm-adds-the-shards-norms": [
        _sign("linalg.norm", _is_p_norm_of_shards, "value"),
        _sign("F.normalize", _splits_axis(2, 1), "value"),
        _sign("F.triplet_margin_loss", lambda c: any(x.splits(-1) for x in c.tensors), "value"),
    ],
    "logsumexp-adds-the-shards": [_sign("logsumexp", _splits_axis(1), "value")],
    "cumsum-negative-axis-corrupts-memory": [
        # The one trial that runs is the first sign's, which fails every time.
        _fatal("cumsum", lambda c: any(axis < 0 and c.x.splits(axis) for axis in _axes(c, 1))),
        _fatal("cumsum", lambda c: any(axis < 0 for axis in _axes(c, 1))),
    ],
    "mean-weighs-uneven-shards-alike": [
        _sign("mean var std _C_ops.mean_all", lambda c: c.x.splits_unevenly(*_axes(c, 1)), "value"),
        _sign(
            "F.cross_entropy",
            lambda c: (
                c.argument(4, "reduction", "mean") == "mean"
                and any(x.splits_unevenly(0) for x in c.tensors[:2])
            ),
            "value",
        ),
    ],
    "mean-losses-weigh-uneven-shards-alike": [
        _sign("F.l1_loss F.mse_loss F.triplet_margin_loss", _is_uneven, "value")
    ],
    "ops-move-uneven-shards": [_sign("", _is_uneven, "raised", "raised")],
    "cross-entropy-gradient-is-fp32": [
        _sign("F.cross_entropy F.softmax_with_cross_entropy", lambda _: True, backward="dtype")
    ],
    "label-smooth-counts-local-classes": [
        _sign("F.label_smooth", lambda c: c.x.splits(-1), "value")
    ],
    "swiglu-halves-each-shard": [
        _sign(
            "incubate.swiglu",
            lambda c: len(c.tensors) == 1 and (c.x.splits(-1) or _gradient_splits(c, 1)),
            "value raised",
            "value raised",
        )
    ],
    "cast-rounds-each-partial": [
        _sign("cast", lambda c: c.x.is_partial and "int" in str(c.argument(1, "dtype")), "value")
    ],
    "expand-forgets-partial": [
        _sign("expand broadcast_to take_along_axis", lambda c: c.x.is_partial, "value"),
        _sign("expand broadcast_to", _gradient_is_partial, backward="value"),
        _sign("put_along_axis", lambda c: c.tensors[-1].is_partial, "value"),
        _sign(
            "where",
            lambda c: any(x.is_partial and x.shape != c.x.shape for x in c.tensors),
            "value",
        ),
    ],
    "concat-forgets-partial": [
        _sign("concat", lambda c: all(x.is_partial for x in c.tensors), "value"),
        _sign("split chunk", _gradient_is_partial, backward="value"),
    ],
    "unbind-forgets-partial": [_sign("unbind", lambda c: c.x.is_partial, "value")],
    "layer-norm-gradient-reads-a-partial": [
        _sign("F.layer_norm", lambda c: c.x.is_partial, backward="value raised")
    ],
    "embedding-gradient-of-a-partial-table": [
        _sign("F.embedding", lambda c: c.tensors[1].is_partial, backward="value raised")
    ],
    "divide-gradient-loses-a-partial": [
        _sign(
            "divide F.normalize F.cosine_similarity",
            _gradient_is_partial,
            backward="value replicas",
        )
    ],
    "reshaping-nothing-kills-the-rank": [
        _fatal("flatten", lambda c: 0 in c.x.shape),
        _fatal("reshape", lambda c: 0 in c.x.shape and -1 in c.argument(1, "shape")),
    ],
    "reshaping-gradient-keeps-the-inputs-shape": [
        _sign("flatten", _flatten_moves, backward=_BAD_SHAPE),
        _sign(
            "cummax cummin",
            _scans_flattened_shards,
            backward=_BAD_SHAPE,
        ),
        _sign("squeeze unsqueeze", _regradient, backward=_BAD_SHAPE),
        _stray("F.pad", lambda c: len(c.x.shape) > 2 and _gradient_splits(c), backward="value"),
        _stray("F.conv1d", _gradient_splits, backward="value raised"),
        _stray(
            "F.cross_entropy",
            lambda c: c.argument(4, "reduction") == "none" and _regradient(c),
            backward="value raised",
        ),
    ],
    "unsqueeze-misplaces-the-split": [
        _sign("unsqueeze", lambda c: len(_axes(c, 1)) > 1 and c.x.splits(-1), "shape")
    ],
    "squeeze-drops-a-short-shards-dim": [_sign("squeeze", _squeezes_a_shard, "shape")],
    "pad-gradient-has-the-wrong-shape": [
        _sign(
            "F.pad",
            lambda c: _pads_a_split_dim(c) or (len(c.x.shape) == 2 and _regradient(c)),
            backward="shape missing",
        )
    ],
    "tile-gradient-over-a-new-dim": [
        _stray(
            "tile",
            lambda c: "S0" in c.gradient and len(c.argument(1, "repeat_times")) > len(c.x.shape),
            backward="value",
        )
    ],
    "uneven-split-is-called-replicated": [
        _sign("transpose F.softmax F.log_softmax", _is_uneven, "shape"),
        _sign(_ATTENTION, _is_uneven, "shape raised"),
    ],
    "scatter-counts-x-on-every-rank": [
        _sign("scatter scatter_nd_add", lambda c: any(x.splits(0) for x in c.tensors[1:]), "value")
    ],
    "scatter-gradient-misplaced": [
        _sign(
            "scatter",
            lambda c: _gradient_is_partial(c) or _gradient_splits(c, 1),
            backward="value shape",
        )
    ],
    "scatter-nd-add-raises": [
        _sign(
            "scatter_nd_add", lambda c: len(c.tensors[1].shape) > len(c.tensors[2].shape), "raised"
        ),
        _fatal("scatter_nd_add", lambda c: len(c.tensors[2].shape) > 1 and c.tensors[2].splits(1)),
    ],
    "take-along-axis-gradient-not-partial": [
        _sign(
            "take_along_axis",
            lambda c: c.tensors[1].splits(*_axes(c, 2)) or f"S{_axes(c, 2)[0]}" in c.gradient,
            backward="value",
        )
    ],
    "indexing-reads-with-local-strides": [
        _sign(
            "Tensor.__getitem__",
            lambda c: [len(x.shape) for x in c.tensors] == [2, 1] and c.x.splits(1),
            "value",
        )
    ],
    "depthwise-filter-gradient-not-partial": [
        _sign(
            "F.conv2d",
            lambda c: _is_depthwise(c) and (c.x.splits(0) or "S0" in c.gradient),
            backward="value",
        )
    ],
    "conv-splits-the-image": [_fatal(_CONVS, _splits_the_image)],
    "conv-splits-its-groups": [_sign("F.conv2d", _splits_groups, "value raised", "value raised")],
    "conv-gradient-with-split-filter": [
        _sign(
            "F.conv1d F.conv2d F.conv3d",
            lambda c: c.x.splits(0) and c.tensors[1].splits(0),
            backward="raised",
        )
    ],
    "matmul-gradient-rule-raises": [
        _sign(
            "matmul bmm F.linear",
            lambda c: len(c.tensors) == 2 and (bool(c.gradient) or _is_uneven(c)),
            backward="raised",
        ),
        # Adding the bias replicates an uneven split there, and 3.3.1 has an op for both.
        OpSign(("F.linear",), _is_uneven, ("backward/raised",), versions="==3.3.0"),
    ],
    "matmul-of-a-vector-has-no-gradient": [
        _sign("matmul", lambda c: any(len(x.shape) == 1 for x in c.tensors), backward="raised")
    ],
    "einsum-raises-on-a-mesh": [_sign("einsum", lambda _: True, "raised")],
    "hsigmoid-loss-raises-on-a-mesh": [_sign("F.hsigmoid_loss", lambda _: True, "raised")],
    "instance-norm-has-no-gradient": [_sign("F.instance_norm", lambda _: True, backward="raised")],
    "norm-layers-raise-on-split-channels": [
        _sign("F.batch_norm F.instance_norm", lambda c: c.x.splits(_channel_dim(c)), "raised")
    ],
    "sort-gradient-raises-on-a-split-axis": [_sign("sort", _splits_axis(1, -1), backward="raised")],
    "unique-has-no-shape": [
        _sign("unique", lambda _: True, "shape"),
        OpSign(("F.rms_norm",), lambda _: True, ("forward/shape",), versions="==3.3.0"),
    ],
    "reshard-sums-every-partial": [
        _sign(
            "max min", lambda c: c.x.splits(*_axes(c, 1)) and _gradient_splits(c), backward="value"
        ),
        _sign("", _averages_into_shards, "value", "value"),
        _sign("", lambda c: "Pavg" in _words(c) and len(c.x.mesh) > 1, backward="value"),
    ],
    "reshard-gives-an-averaged-scalar-a-dim": [
        _sign(
            "",
            lambda c: any(not x.shape and "Pavg" in x.placements for x in c.tensors),
            "shape",
            "shape",
        )
    ],
    "reshard-between-uneven-shards": [
        _fatal("distributed.reshard", _moves_uneven_shards),
        _fatal("concat", _concat_moves_uneven_shards),
        _fatal(
            "incubate.fused_linear", lambda c: all(x.splits_unevenly(-1) for x in c.tensors[:2])
        ),
        _fatal(
            "subtract", lambda c: all(x.splits_unevenly() for x in c.tensors) and _broadcasts(c)
        ),
        _fatal(
            "split",
            lambda c: isinstance(c.argument(1, "num_or_sections"), list) and "S0" in c.gradient,
        ),
        _fatal(
            "Tensor.__getitem__",
            lambda c: "::" in c.expression and c.x.splits() and _gradient_splits(c, 2),
        ),
        _sign(
            "incubate.fused_rotary_position_embedding",
            lambda c: (
                any(x.splits(0) for x in c.tensors) and any(x.splits(-1) for x in c.tensors[2:])
            ),
            "raised",
        ),
    ],
    "reshard-on-two-axes-drops-uneven-shards": [
        _sign("", lambda c: len(c.x.mesh) > 1 and _is_uneven(c), backward="raised")
    ],
}
