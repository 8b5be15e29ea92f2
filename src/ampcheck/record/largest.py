"""Records one update of the elements of a large parameter whose gradient is largest.

A fixed sample may contain no element that the step changes, as in an embedding of which few rows
are used. An update is not linear, so a sketch cannot show it either.
"""

from collections.abc import Mapping

import numpy as np
import paddle.distributed as dist

from ampcheck.paddle_internals.tensors import local_part, values_of
from ampcheck.paddle_types import Array, Tensor
from ampcheck.record.halves import widened
from ampcheck.record.layout import Layout
from ampcheck.record.recorder import Recorder, dtype_name, layout_of, with_partials_summed
from ampcheck.record.sampling import largest_role

_ELEMENTS = 64


def record_before(
    recorder: Recorder, name: str, step: int, gradient: Tensor, state: Mapping[str, Tensor]
) -> Array | None:
    """Record the gradient and the old state, and return the elements' indices, a row for each dim.

    They are picked from the region of which this rank holds both the gradient and all the state.
    """
    if local_part(gradient) is None:
        return None
    gradient = with_partials_summed(gradient)  # as the update is about to do
    parts = [_part(tensor) for tensor in (gradient, *state.values())]
    regions = [part[1] for part in parts if part]
    if not all(parts) or any(tensor.shape != gradient.shape for tensor in state.values()):
        return None
    starts = np.max([[held.start for held in region] for region in regions], axis=0)
    stops = np.min([[held.stop for held in region] for region in regions], axis=0)
    if not parts[0] or np.any(stops <= starts):
        return None
    values, own = parts[0][0], np.array([held.start for held in regions[0]])
    sizes = np.abs(widened(values[tuple(map(slice, starts - own, stops - own))]))
    count = min(_ELEMENTS, sizes.size)
    # Few elements are as large as the largest of a sample, and only those need sorting.
    least = np.sort(sizes.ravel()[:: max(min(sizes.size // count, 61), 1)])[-count]
    found = np.flatnonzero(~(sizes < least))
    picked = found[np.argpartition(-sizes.ravel()[found], count - 1)[:count]]
    indices: Array = np.array(np.unravel_index(picked, sizes.shape)) + starts[:, None]
    record(recorder, name, step, indices, "old", {"gradient": gradient, **state})
    return indices


def record(
    recorder: Recorder,
    name: str,
    step: int,
    indices: Array,
    when: str,
    tensors: Mapping[str, Tensor],
) -> None:
    """Record these elements of each tensor that has them here. `when` is "old" or "new"."""
    rank = dist.get_rank()
    for role, tensor in tensors.items():
        if (part := _part(tensor)) and len(part[1]) == len(indices):
            values, region = part
            own = indices - np.array([[held.start] for held in region])
            if np.all((own >= 0) & (own < np.array(values.shape)[:, None])):
                layout = Layout(dtype_name(tensor), (rank,))
                role = largest_role(rank, when, role)
                recorder.add_array(role, name, step, values[tuple(own)], layout)


def _part(tensor: Tensor) -> tuple[Array, list[range]] | None:
    """Return this rank's values, and the region of the whole tensor that they fill."""
    if (local := local_part(tensor)) is None:
        return None
    values, region = values_of(local), layout_of(tensor).region(tensor.shape, dist.get_rank())
    return (values, region) if values.shape == tuple(map(len, region)) else None
