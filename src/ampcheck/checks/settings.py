"""The suite's own optimizer and scaler hold the settings that it gave them.

The other checks read their settings from these objects, and so would miss a setting that was lost.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict

from ampcheck.cases import recipe as requested
from ampcheck.checks.evidence import ROUNDOFF, Evidence, Found, Results, given
from ampcheck.checks.needs import Scope, Stage, declare, readable
from ampcheck.record.hyperparameters import ScalerSettings
from ampcheck.record.trace import Trace


def is_made_by_suite(evidence: Evidence, part: str) -> bool:
    """Return whether the suite made the "optimizer" or the "scaler". A model may make its own."""
    facts = evidence.baseline.ranks[0].probes.model if evidence.baseline else None
    return evidence.recipe is not None and facts is not None and part not in facts.own_parts


_SUITE_OPTIMIZER = Scope("the suite's own optimizer", lambda e: is_made_by_suite(e, "optimizer"))
_SUITE_SCALER = Scope(
    "the suite's own scaler", lambda e: e.run.dtype == "fp16" and is_made_by_suite(e, "scaler")
)


@declare("scaler settings", Stage.SETTINGS, _SUITE_SCALER, readable("scales"))
def check_scaler(evidence: Evidence) -> Results:
    wanted = ScalerSettings(
        given(evidence.recipe).initial_scale, True,
        requested.GROW_AFTER, requested.GROW_BY, requested.BACK_OFF_AFTER, requested.BACK_OFF_BY,
    )  # fmt: skip
    actual = evidence.trace.setup.scaler or ScalerSettings(1.0, False, 0, 1.0, 0, 1.0)
    for setting, value in asdict(wanted).items():
        if (found := getattr(actual, setting)) != value:
            message = f"the scaler's {setting} is {found:g}, and {value:g} was asked for"
            facts = {"setting": setting, "found": found, "wanted": value}
            yield evidence.finding("scaling/schedule", message, 0, facts=facts)
            return


@declare("optimizer settings", Stage.SETTINGS, _SUITE_OPTIMIZER, readable("rules"))
def check_optimizer(evidence: Evidence) -> Results:
    found: dict[str, list[Found]] = {}
    for step, name, setting, actual, wanted in _settings(evidence):
        if not math.isclose(actual, wanted, rel_tol=ROUNDOFF["fp32"]):
            message = f"the optimizer's {setting} is {actual:.6g}, and {wanted:.6g} was asked for"
            code = "clipping/mismatch" if setting == "clip_norm" else "updates/weight"
            found.setdefault(code, []).append((step, name, message, {"setting": setting}))
    for code, entries in found.items():
        yield from evidence.first_of(code, entries)


def _rate(trace: Trace, step: int) -> float:
    return trace.setup.learning_rate / (1 + requested.LR_DECAY * step)


def _settings(evidence: Evidence) -> Iterator[tuple[int, str, str, float, float]]:
    """Yield the step, the parameter, the setting's name, its value, and the requested value."""
    trace, recipe = evidence.trace, given(evidence.recipe)
    for step, (rate, *_) in trace.ranks[0].rates.items():
        yield step, "", "learning rate", rate, _rate(trace, step)
    adam = {"beta1": requested.BETA1, "beta2": requested.BETA2, "epsilon": recipe.epsilon}
    for name, spec in trace.setup.parameters.items():
        if not spec.trainable or not (rule := trace.setup.rules.get(name)):
            continue
        for setting in adam if recipe.optimizer == "adamw" else ():
            yield 0, name, setting, rule.settings.get(setting, math.nan), adam[setting]
        yield 0, name, "weight decay", rule.weight_decay, spec.weight_decay
        if spec.lr_factor != 1:  # a parameter may also have a factor of its own
            yield 0, name, "factor for the learning rate", rule.lr_factor, spec.lr_factor
    if trace.setup.clip_norm:  # and it may opt out of clipping
        limits = [rule.clip.limit for rule in trace.setup.rules.values() if rule.clip]
        yield 0, "", "clip_norm", max(limits, default=math.inf), trace.setup.clip_norm
