"""Passes a batch to a model in the form that the model takes, and computes the loss."""

from collections.abc import Mapping

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck.cases.case import Case
from ampcheck.data.batches import Batch, has_rows, mapped, row_count
from ampcheck.errors import UsageError
from ampcheck.models.api import Model
from ampcheck.paddle_types import Array, Layer, Mesh, Nested, Tensor


def to_tensors(batch: Batch, meshes: list[Mesh], widen: bool) -> Batch:
    """Put the inputs on the first stage's mesh and the labels on the last's, split by rows."""
    inputs, labels = batch
    rows = row_count(batch)

    def convert(array: Array, is_label: bool) -> Tensor:
        tensor = paddle.to_tensor(array, "float64" if widen and array.dtype == np.float32 else None)
        if not meshes:
            return tensor
        mesh = meshes[-1 if is_label else 0]
        over_dp = dist.Shard(0) if has_rows(array, rows) else dist.Replicate()
        placements = [over_dp if axis == "dp" else dist.Replicate() for axis in mesh.dim_names]
        return dist.shard_tensor(tensor, mesh, placements)

    def convert_all(tree: Nested, is_label: bool) -> Nested:
        return mapped(lambda array: convert(array, is_label), tree)

    if isinstance(inputs, Mapping):  # a model that computes its own loss takes labels here
        placed = {key: convert_all(value, "label" in key) for key, value in inputs.items()}
        return placed, convert_all(labels, True)
    return convert_all(inputs, False), convert_all(labels, True)


def in_rank_order(rows: Array, case: Case) -> Array:
    """Reorder rows so that the micro-batches that each rank cuts from its part match one rank's."""
    by_micro_batch = rows.reshape(case.micro_batches, case.dp, -1, *rows.shape[1:])
    return by_micro_batch.swapaxes(0, 1).reshape(rows.shape)


def loss_of(model: Model, network: Layer, inputs: Nested, labels: Nested) -> Tensor:
    if isinstance(inputs, Mapping):
        output = network(**inputs)
    else:
        output = network(*inputs) if isinstance(inputs, tuple) else network(inputs)
    return output_loss(model, output, labels)


def output_loss(model: Model, output: Nested, labels: Nested) -> Tensor:
    if model.loss:
        loss = model.loss(output, labels)
    elif isinstance(output, Mapping):
        loss = output.get("loss")
    else:
        loss = output[0] if isinstance(output, tuple | list) else getattr(output, "loss", output)
    shape = getattr(loss, "shape", None)
    if shape is None or set(shape) - {1}:
        found = f"a {type(loss).__name__}" if shape is None else f"of shape {list(shape)}"
        raise UsageError(
            f"{model.name}'s loss is {found}, and must be a tensor of one number. "
            "Give the Model a `loss` function that returns the mean."
        )
    return loss
