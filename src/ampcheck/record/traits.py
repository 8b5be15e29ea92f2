"""Observes the traits of a model that known bugs name. known_bugs/model_traits.toml lists them."""

from collections.abc import Iterable

from paddle import nn

from ampcheck.paddle_types import Layer

_FP32_NORMS = ("LayerNorm", "BatchNorm", "InstanceNorm")


def traits_of(layers: Iterable[Layer]) -> frozenset[str]:
    """Return which of `OBSERVABLE_TRAITS` these layers have, and `rows=N` for each first dim.

    Parameters' shapes count too, since a user's layer may call a functional op.
    """
    found: set[str] = set()
    for layer in layers:
        own = layer.parameters(include_sublayers=False)
        dims, classes = {weight.ndim for weight in own}, str(type(layer).__mro__)
        traits = {
            "convolution": "Conv" in classes or max(dims, default=0) > 3,
            "rnn": isinstance(layer, nn.RNNCellBase),
            "biased_linear": dims >= {1, 2},
            "fp32_norm": any(norm in classes for norm in _FP32_NORMS),
            "frozen_parameters": any(weight.stop_gradient for weight in own),
            "scalar_parameter": 0 in dims,
        }
        found.update(trait for trait, is_present in traits.items() if is_present)
        found.update(f"rows={weight.shape[0]}" for weight in own if weight.ndim)
    return frozenset(found)
