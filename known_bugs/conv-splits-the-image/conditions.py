"""Conditions that the signs in bug.toml call."""

from ampcheck.known_bugs.ops import channel_dim, gradient_splits


def splits_the_image(call):
    """Return whether the input, the filters or the gradient is split along a spatial dim."""
    x, filters = call.tensors[:2]
    dims = range(1, len(x.shape))
    in_x = x.splits(*(dim for dim in dims if dim != channel_dim(call)))
    return in_x or filters.splits(*dims[1:]) or gradient_splits(call, 2)
