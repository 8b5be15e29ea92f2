"""Each optimizer's update, in float64. To add one, write its rule and put it in `OPTIMIZERS`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ampcheck.checks.evidence import per_step, rounding
from ampcheck.record.hyperparameters import UpdateRule
from ampcheck.record.series import Floats, norms

Expected = dict[str, tuple[Floats, Floats]]
"""For "weight" and each kind of state, its new values and the error that rounding explains."""


@dataclass(frozen=True)
class Updates:
    """One parameter's updates. Every array has a row for each."""

    rule: UpdateRule
    rate: Floats
    gradient: Floats
    magnitudes: Floats
    """The sum of the absolute values of the gradient's terms."""
    gradient_unit: Floats
    """The error of one rounding of the gradient."""
    old: Mapping[str, Floats]
    new: Mapping[str, Floats]
    """Rules compute the new weight from this recorded state, so that each error has one cause."""
    powers: Mapping[str, Floats]
    """"beta1" and "beta2", each to the power of the number of updates."""


@dataclass(frozen=True)
class OptimizerRule:
    expect: Callable[[Updates], Expected]
    state: tuple[str, ...] = ()
    needs_whole_tensors: bool = False


def _sgd(step: Updates) -> Expected:
    old = step.old["weight"]
    unit = _fp32(old) + step.rate * step.gradient_unit
    return {"weight": (old - step.rate * step.gradient, unit)}


def _momentum(step: Updates) -> Expected:
    settings, old = step.rule.settings, step.old["weight"]
    rescale, decay = settings["rescale_grad"], settings["l2"] * old
    gradient = rescale * step.gradient + decay
    unit = abs(rescale) * step.gradient_unit + _fp32(decay)
    kept, move = settings["momentum"] * step.old["velocity"], step.new["velocity"]
    if settings["use_nesterov"]:
        move = gradient + settings["momentum"] * move
    return {
        "weight": (old - step.rate * move, _fp32(old) + step.rate * (unit + _fp32(move))),
        "velocity": (kept + gradient, _fp32(kept) + unit),
    }


def _adam(step: Updates) -> Expected:
    """Adam and AdamW. Adam's decay is a regularizer, and so is in the gradient already."""
    expected, old, second = _moments(step), step.old["weight"], step.new["moment2"]
    if step.rule.settings["amsgrad"]:
        second = np.maximum(second, step.old["moment2_max"])
        expected["moment2_max"] = second, _fp32(second)
    move = _direction(step, step.rate, second)
    unit = _fp32(abs(old) + abs(move) / (1 - step.powers["beta2"]))
    expected = {"weight": (old * (1 - step.rate * step.rule.weight_decay) - move, unit), **expected}
    if step.rule.settings.get("lazy_mode"):  # it leaves alone the rows that a sparse gradient lacks
        idle = (step.gradient == 0) & (step.new["moment2"] == step.old["moment2"])
        for role, (values, unit) in expected.items():
            expected[role] = np.where(idle, step.old[role], values), unit
    return expected


def _lamb(step: Updates) -> Expected:
    old, decay = step.old["weight"], step.rule.weight_decay
    move = _direction(step, 1.0, step.new["moment2"]) + decay * old
    if decay > 0 or step.rule.settings["always_adapt"]:
        trust = np.where(norms(old) * norms(move) > 0, norms(old) / norms(move), 1)
        move = move * per_step(trust, move)
    # The two norms are sums in fp32, whose error grows with their length.
    roundings = 1 / (1 - step.powers["beta2"]) + np.sqrt(old[0].size)
    unit = _fp32(abs(old) + roundings * step.rate * abs(move))
    return {"weight": (old - step.rate * move, unit), **_moments(step)}


def _adagrad(step: Updates) -> Expected:
    settings, g = step.rule.settings, step.gradient
    before = np.maximum(step.old["moment"], settings["initial_accumulator_value"])
    spread = np.sqrt(step.new["moment"]) + settings["epsilon"]
    unit = _fp32(before + g**2) + 2 * step.magnitudes * step.gradient_unit
    return {"weight": _moved(step, step.rate / spread), "moment": (before + g**2, unit)}


def _adadelta(step: Updates) -> Expected:
    rho, epsilon = step.rule.settings["rho"], step.rule.settings["epsilon"]
    before = step.old["_avg_squared_update"]
    ratio = (before + epsilon) / (step.new["_avg_squared_grad"] + epsilon)
    unit = (
        _fp32(before + ratio * step.gradient**2) + 2 * ratio * step.magnitudes * step.gradient_unit
    )
    return {
        "weight": _moved(step, step.rate * np.sqrt(ratio)),
        "_avg_squared_grad": _mean_square(step, "_avg_squared_grad", rho),
        "_avg_squared_update": (rho * before + (1 - rho) * ratio * step.gradient**2, unit),
    }


def _adamax(step: Updates) -> Expected:
    settings, old = step.rule.settings, step.old["weight"]
    peak = np.maximum(
        abs(step.gradient), settings["beta2"] * step.old["inf_norm"] + settings["epsilon"]
    )
    move = step.rate * step.new["moment"] / step.new["inf_norm"] / (1 - step.powers["beta1"])
    return {
        "weight": (old - move, _fp32(abs(old) + abs(move) / (1 - step.powers["beta1"]))),
        "moment": _mean(step, "moment", settings["beta1"]),
        "inf_norm": (peak, _fp32(peak) + step.gradient_unit),
    }


def _rmsprop(step: Updates) -> Expected:
    settings, old = step.rule.settings, step.old["weight"]
    expected = {"mean_square": _mean_square(step, "mean_square", settings["rho"])}
    square = variance = step.new["mean_square"] + settings["epsilon"]
    if settings["centered"]:
        expected["mean_grad"] = _mean(step, "mean_grad", settings["rho"])
        variance = square - step.new["mean_grad"] ** 2
    kept, factor = settings["momentum"] * step.old["momentum"], step.rate / np.sqrt(variance)
    unit = _fp32(kept) + factor * (step.gradient_unit + _fp32(step.gradient) * square / variance)
    expected["momentum"] = kept + factor * step.gradient, unit
    move = step.new["momentum"]
    return {"weight": (old - move, _fp32(abs(old) + abs(move))), **expected}


def _moved(step: Updates, factor: Floats) -> tuple[Floats, Floats]:
    """Return the weight minus `factor` times the gradient, and its rounding error."""
    old, move = step.old["weight"], factor * step.gradient
    return old - move, _fp32(abs(old) + abs(move)) + factor * step.gradient_unit


def _moments(step: Updates) -> Expected:
    return {
        "moment1": _mean(step, "moment1", step.rule.settings["beta1"]),
        "moment2": _mean_square(step, "moment2", step.rule.settings["beta2"]),
    }


def _mean(step: Updates, role: str, beta: float) -> tuple[Floats, Floats]:
    g, old = step.gradient, step.old[role]
    # 1 - beta is only as exact as beta is in fp32.
    return beta * old + (1 - beta) * g, _fp32(old) + (1 - beta) * step.gradient_unit + _fp32(g)


def _mean_square(step: Updates, role: str, beta: float) -> tuple[Floats, Floats]:
    g, old = step.gradient, step.old[role]
    unit = _fp32(old + g**2) + (1 - beta) * 2 * step.magnitudes * step.gradient_unit
    return beta * old + (1 - beta) * g**2, unit


def _direction(step: Updates, rate: Floats | float, second: Floats) -> Floats:
    spread = np.sqrt(second / (1 - step.powers["beta2"])) + step.rule.settings["epsilon"]
    return np.asarray(rate * step.new["moment1"] / (1 - step.powers["beta1"]) / spread)


def _fp32(values: Floats) -> Floats:
    return rounding(abs(values), "fp32")


_MOMENTS = ("moment1", "moment2")
OPTIMIZERS = {
    "sgd": OptimizerRule(_sgd),
    "momentum": OptimizerRule(_momentum, ("velocity",)),
    "adam": OptimizerRule(_adam, _MOMENTS),
    "adamw": OptimizerRule(_adam, _MOMENTS),
    "lamb": OptimizerRule(_lamb, _MOMENTS, needs_whole_tensors=True),
    "adagrad": OptimizerRule(_adagrad, ("moment",)),
    "adadelta": OptimizerRule(_adadelta, ("_avg_squared_grad", "_avg_squared_update")),
    "adamax": OptimizerRule(_adamax, ("moment", "inf_norm")),
    "rmsprop": OptimizerRule(_rmsprop, ("momentum", "mean_square")),
}
