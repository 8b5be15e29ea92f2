"""Conditions that the signs in bug.toml call."""


def splits_a_flattened_dim(call):
    """Return whether x is split along a dim that flatten merges into an earlier one."""
    start, stop = call.argument(1, "start_axis", 0), call.argument(2, "stop_axis", -1)
    first, last = (dim % len(call.x.shape) for dim in (start, stop))
    return any(map(call.x.splits, range(first + 1, last + 1)))
