"""Evaluates the Python expressions in a sign, whose names are the traits of a run."""

import ast
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from types import CodeType

from ampcheck.cases.description import OBSERVABLE_TRAITS, RunDescription
from ampcheck.cases.features import FEATURES
from ampcheck.cases.model_refs import MODELS
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.errors import UsageError
from ampcheck.files import read_toml_as
from ampcheck.own_suite import known_bugs_folder
from ampcheck.record.placements import leaves_empty_shard

Traits = Mapping[str, object]
"""None stands for a trait that the run may or may not have."""

MODEL_TRAITS = read_toml_as(known_bugs_folder() / "model_traits.toml", dict[str, list[str]])
_NUMBERS = ("dp", "tp", "cp", "pp", "ranks", "zero", "micro_batches")
_BUILTINS = {"__builtins__": {}, "min": min, "max": max, "inf": math.inf}


@functools.lru_cache(maxsize=256)
def of_run(run: RunDescription) -> Traits:
    model = MODELS.get(run.model)
    words = run.features | (model.always if model else frozenset())
    observed = run.observed_traits
    return {
        **{word: word in words for word in FEATURES},
        **{name: getattr(run, name) for name in (*_NUMBERS, "sp", "mastergrad")},
        **{dtype: run.dtype == dtype for dtype in ("fp32", "fp16", "bf16")},
        **{level: run.level == level for level in ("O1", "O2")},
        **{trait: model and model.name in models for trait, models in MODEL_TRAITS.items()},
        **({} if observed is None else {trait: trait in observed for trait in OBSERVABLE_TRAITS}),
        **({} if observed is None else {"empty_shard": _has_empty_shard(observed, run.dp)}),
        "own_model": model is None,
        "schedule": run.schedule is not None,
        "scaler": run.dtype == "fp16" and not run.has("static"),
    }


def _has_empty_shard(observed: frozenset[str], ranks: int) -> bool:
    sizes = [int(trait.removeprefix("rows=")) for trait in observed if trait.startswith("rows=")]
    return any(leaves_empty_shard(rows, ranks) for rows in sizes)


def of_finding(finding: Finding, verdict: Verdict, run: RunDescription) -> Traits:
    """Return the run's traits, and those of one of its findings."""
    parameters, facts = list(verdict.layer_errors), finding.facts
    name = finding.parameter or ""
    return {
        **of_run(run),
        "facts": facts,
        "errors": verdict.errors,
        "scales": verdict.loss_scales or [1.0],
        "name": name,
        "position": parameters.index(name) if name in parameters else -1,
        "has_bias": f"{name.rpartition('.')[0]}.bias" in parameters,
        "stays_half": facts.get("wanted") == "fp32" and facts.get("found") in ("fp16", "bf16"),
    }


def may_hold(expression: str, traits: Traits) -> bool:
    return any(values(expression, traits))


def surely_holds(expression: str, traits: Traits) -> bool:
    return all(values(expression, traits))


def values(expression: str, traits: Traits) -> Iterator[object]:
    """Yield the expression's value for each combination of the unknown traits that it names."""
    code, names = _compiled(expression)
    if misspelt := [name for name in names if name not in traits]:
        raise UsageError(
            f"A known bug's sign has {expression!r}, but {misspelt[0]!r} is no trait. "
            "docs/paddle-bugs.md lists the traits."
        )
    choices = [(False, True) if traits[name] is None else (traits[name],) for name in names]
    for chosen in itertools.product(*choices):
        yield eval(code, _BUILTINS, dict(zip(names, chosen, strict=True)))


@functools.cache
def _compiled(expression: str) -> tuple[CodeType, list[str]]:
    try:
        tree = ast.parse(f"({expression})", mode="eval")
    except SyntaxError as error:
        raise UsageError(f"A known bug's sign has {expression!r}: {error.msg}.") from None
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return compile(tree, "<sign>", "eval"), sorted(names.difference(_BUILTINS))
