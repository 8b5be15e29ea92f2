"""Lists the changes that may cure a failure, smallest first."""

import re
from collections.abc import Iterator
from dataclasses import replace

from ampcheck.checks.verdict import Culprit
from ampcheck.scripts.changes import Change, ChangeReport
from ampcheck.scripts.trials import Trial

_LIST_NAMES = {
    "matmul": "matmul_v2",
    "add": "elementwise_add",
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
_LOWER_SCALE_BY = 2.0**8


def near(culprit: Culprit, base: Change, script: ChangeReport) -> list[Change]:
    """Return `base` with the culprit's op on the black list, or with its layer in fp32."""
    if culprit.direction == "update":
        return []
    layers = [_with_layer(base, layer) for layer in _enclosing_layers(culprit, script)]
    name = _LIST_NAMES.get(culprit.op, culprit.op)
    # The lists do not reach a cast, an op in place or a PyLayer.
    if name == "cast" or name.endswith("_") or not name.islower() or name in base.black_list:
        return layers
    listed = replace(base, black_list=(*base.black_list, name))
    if script.half_share(culprit.op) > _MOST_WORK_LISTED * script.half_share():
        return [*layers, listed]
    # A NaN, or the error of an op that is no product, mostly comes from inputs already rounded.
    if culprit.kind in ("overflow", "underflow") or culprit.op in _PRODUCTS:
        return [listed, *layers]
    return [*layers[:1], listed, *layers[1:]]


def first(failed: Trial) -> list[Change]:
    """Return every candidate for the unchanged script."""
    culprit, codes, script = failed.culprit, failed.codes, failed.report
    is_fp16, is_o2 = script.dtype == "float16", script.level == "O2"
    scale = script.loss_scale if is_fp16 else 0.0
    bf16, master_grad = [Change(dtype="bfloat16")] * is_fp16, [Change(master_grad=True)] * is_o2
    higher = [Change(loss_scale=other) for other in _HIGHER_SCALES if other > scale > 0]
    lower = [Change(loss_scale=max(scale / _LOWER_SCALE_BY, 1.0))] * (scale > 1)
    local = near(culprit, Change(), script) if culprit else []
    if "loop/no-scaler" in codes:
        likely = bf16
    elif culprit and culprit.direction == "forward":
        likely = local
    elif culprit and culprit.direction == "backward":
        likely = [*higher, *local] if culprit.kind == "underflow" else [*local, *lower]
    elif any(code.startswith("scaling/") for code in codes):
        likely = [*lower, *master_grad]
    else:
        likely = [*master_grad, *higher]
    both = [Change(dtype="bfloat16", level="O1")] * (is_fp16 and is_o2)
    if failed.lacks_master_weights:  # without them, updates cannot be checked at O2
        own = [Change()] * (culprit is None)
        likely = [replace(change, master_weight=True) for change in (*own, *likely, *bf16)]
        bf16 = []
    return list(dict.fromkeys([*likely, *[Change(level="O1")] * is_o2, *bf16, *both]))


def _enclosing_layers(culprit: Culprit, script: ChangeReport) -> Iterator[str]:
    """Yield the culprit's layer and its parent. A whole network in fp32 is no cure."""
    if not culprit.layer and culprit.layer_class not in ("", *script.networks):
        yield culprit.layer_class  # an outermost layer without parameters, such as a loss
    yield from filter(None, [culprit.layer, culprit.layer.rpartition(".")[0]])


def _with_layer(base: Change, layer: str) -> Change:
    """Once a second of several numbered layers fails, keep them all in fp32."""
    pattern = _any_number(layer)
    others = tuple(kept for kept in base.fp32_layers if _any_number(kept) != pattern)
    is_repeated = others != base.fp32_layers and pattern != "*"
    layers = (*others, pattern) if is_repeated else (*base.fp32_layers, layer)
    return replace(base, fp32_layers=tuple(dict.fromkeys(layers)))


def _any_number(layer: str) -> str:
    return re.sub(r"\d+", "*", layer)
