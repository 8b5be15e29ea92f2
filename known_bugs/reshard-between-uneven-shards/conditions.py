"""Conditions that the signs in bug.toml call."""

from ampcheck.known_bugs.ops import axes


def has_odd_size(call):
    return any(size > 1 and size % 2 for tensor in call.tensors for size in tensor.shape)


def concat_moves_uneven_shards(call):
    """concat's rule moves a split of the joined axis to another dim."""
    (axis,) = axes(call, 1, 0)
    is_odd = has_odd_size(call) or sum(x.shape[axis] for x in call.tensors) % 2 == 1
    in_gradient = f"S{axis % len(call.x.shape)}" in call.gradient
    return (is_odd and in_gradient) or any(x.splits_unevenly(axis) for x in call.tensors)
