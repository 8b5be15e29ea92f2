"""Lists the changes that may cure a failure, smallest first."""

import math
import re
from dataclasses import replace

from ampcheck.checks.verdict import Culprit
from ampcheck.record.halves import LARGEST_FP16
from ampcheck.scripts.changes import Change
from ampcheck.scripts.trials import Trial

_LIST_NAMES = {
    "matmul": "matmul_v2",
    "add": "elementwise_add",
    "add_n": "sum",
    "subtract": "elementwise_sub",
    "multiply": "elementwise_mul",
    "divide": "elementwise_div",
    "maximum": "elementwise_max",
    "minimum": "elementwise_min",
    "remainder": "elementwise_mod",
    "sum": "reduce_sum",
    "mean": "reduce_mean",
    "prod": "reduce_prod",
    "embedding": "lookup_table_v2",
    "cross_entropy_with_softmax": "softmax_with_cross_entropy",
}
"""auto_cast's lists know these ops by their older names, and silently ignore the new ones."""
_PRODUCTS = ("matmul", "linear_v2", "conv2d", "einsum")
_MOST_WORK_LISTED = 0.5
"""Listing an op that does more of the half work than this is a larger change than one layer."""
_HIGHER_SCALES = (2.0**16, 2.0**24)
_ROOM = 16
"""A lowered loss scale leaves this factor for gradients above the one that overflowed."""
_USUAL_SCALE = 1024


def first(failed: Trial) -> list[Change]:
    """Return every candidate for the unchanged script."""
    is_fp16, is_o2 = failed.report.dtype == "float16", failed.report.level == "O2"
    base = Change(master_weight=failed.lacks_master_weights)  # O2 cannot be checked without them
    is_in_update = not failed.culprit or failed.culprit.direction == "update"
    changes = [base] if base.master_weight and is_in_update else []
    changes += treating(failed, base)
    changes += [Change(level="O1")] * is_o2
    changes += [replace(base, dtype="bfloat16")] * is_fp16
    changes += [Change(dtype="bfloat16", level="O1")] * (is_fp16 and is_o2)
    return list(dict.fromkeys(changes))


def treating(failed: Trial, base: Change) -> list[Change]:
    """Return the additions to `base` that treat the failure which the script had under it."""
    culprit, script = failed.culprit, failed.report
    scale = 0.0
    if (base.dtype or script.dtype) == "float16":
        scale = base.loss_scale or script.loss_scale
    higher = [replace(base, loss_scale=other) for other in _HIGHER_SCALES if other > scale > 0]
    master_grad = [replace(base, master_grad=True)] * ((base.level or script.level) == "O2")
    if "loop/no-scaler" in failed.codes:
        return [replace(base, dtype="bfloat16")]
    if not culprit or culprit.direction == "update":
        is_too_high = scale > 1 and any(code.startswith("scaling/") for code in failed.codes)
        lower = _with_scale(base, min(min(failed.loss_scales or [scale]) / 4, _USUAL_SCALE))
        return [lower, *master_grad] if is_too_high else [*master_grad, *higher[:1]]
    local = _local(failed, culprit, base)
    if culprit.direction == "forward":
        return local
    if culprit.kind == "underflow":
        return [*higher, *local]
    if culprit.kind == "overflow" and scale > 1:
        used = dict(enumerate(failed.loss_scales)).get(culprit.step, scale)
        fitting = used * LARGEST_FP16 / abs(culprit.fp32_value) / _ROOM
        lower = _with_scale(base, min(fitting, _USUAL_SCALE))
        return [lower, *local] if fitting >= _ROOM else [*local, lower]
    return [*local, *master_grad]


def _with_scale(base: Change, at_most: float) -> Change:
    return replace(base, loss_scale=2.0 ** math.floor(math.log2(max(at_most, 1))))


def _local(failed: Trial, culprit: Culprit, base: Change) -> list[Change]:
    """Return `base` with the culprit's op on the black list, or with its layer in fp32."""
    if culprit.op == "linear":  # the function calls this op
        culprit = replace(culprit, op="linear_v2")
    layers, script = _in_fp32(failed, culprit, base), failed.report
    # The lists do not reach a cast, an op in place or a PyLayer.
    if culprit.op in ("cast", "decorate") or culprit.op.endswith("_") or not culprit.op.islower():
        return layers
    listed = _with_listed(base, culprit.op)
    if script.half_share(culprit.op) > _MOST_WORK_LISTED * script.half_share():
        return [*layers, listed]
    # A NaN, or the error of an op that is no product, mostly comes from inputs already rounded.
    # Code outside the layers is often outside auto_cast too, where the lists have no effect.
    is_in_layer = culprit.layer or culprit.layer_class
    if (is_in_layer and culprit.kind in ("overflow", "underflow")) or culprit.op in _PRODUCTS:
        return [listed, *layers]
    return [*layers[:1], listed, *layers[1:]]


def _in_fp32(failed: Trial, culprit: Culprit, base: Change) -> list[Change]:
    """Return the ways to run the code around the culprit in fp32, other than the whole network."""
    layer = culprit.layer or culprit.layer_class
    own_code = replace(base, fp32_code=_with_layer(base.fp32_code, layer))
    if not layer:
        own_code = replace(base, fp32_outputs=True)
    # auto_cast computes a matmul in half precision even from fp32 inputs.
    partly = [own_code] * (culprit.op not in _PRODUCTS)
    partly += [_with_listed(own_code, "matmul")] * bool(failed.report.half_share("matmul"))
    if not layer or layer in failed.report.networks:
        return partly
    whole, *parent = (
        replace(base, fp32_layers=_with_layer(base.fp32_layers, name))
        for name in (layer, layer.rpartition(".")[0])
        if name
    )
    return [whole, *partly * failed.has_sublayers(layer), *parent]


def _with_listed(base: Change, op: str) -> Change:
    ops = dict.fromkeys([*base.black_list, _LIST_NAMES.get(op, op)])
    return replace(base, black_list=tuple(ops))


def _with_layer(kept: tuple[str, ...], layer: str) -> tuple[str, ...]:
    """Add a layer's name. Once a second of several numbered layers fails, add them all."""
    pattern = _any_number(layer)
    others = tuple(name for name in kept if _any_number(name) != pattern)
    if layer in kept:
        return kept
    return (*others, pattern) if others != kept and pattern != "*" else (*kept, layer)


def _any_number(layer: str) -> str:
    return re.sub(r"\d+", "*", layer)
