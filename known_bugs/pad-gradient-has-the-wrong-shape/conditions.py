"""Conditions that the signs in bug.toml call."""


def pads_a_split_dim(call):
    pads = call.argument(1, "pad")
    if not isinstance(pads, list) or len(pads) != 2 * len(call.x.shape):
        return False
    return any(width and call.x.splits(index // 2) for index, width in enumerate(pads))
