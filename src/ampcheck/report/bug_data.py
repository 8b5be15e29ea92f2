"""The known bugs as the page shows them: their texts, and the setups that can meet them."""

import ast
import re

from ampcheck.cases import terms
from ampcheck.cases.axes import AXES
from ampcheck.cases.features import FEATURES, SCHEDULES
from ampcheck.cases.model_refs import MODELS
from ampcheck.known_bugs import BUGS_BY_ID, KnownBug, traits
from ampcheck.patches import patching

Condition = dict[str, list[str] | list["Condition"]]
"""`all` or `any` of other conditions; or a setup `has` one of some words, or `lacks` them all."""

_TEXTS = ("id", "title", "severity", "effect", "workaround", "cause", "fix", "needs", "releases")
_STAGES = {f"zero{stage}": stage for stage in (1, 2, 3)}
_SCHEDULES = sorted(SCHEDULES)
_NEEDED_WORDS = {
    terms.PIPELINE: "pp",
    terms.TENSOR_PARALLEL: "tp",
    terms.O2: "o2",
    terms.SCALER: "fp16",
    terms.ZERO_1: "zero1",
}
# A trait's value without any of these words, and with each. Other traits are words themselves.
_TRAIT_VALUES: dict[str, tuple[int, dict[str, int]]] = {
    **{axis.word: (1, {axis.word: 2}) for axis in AXES},
    "ranks": (2, {}),
    "zero": (0, _STAGES),
    "micro_batches": (1, dict.fromkeys(["accum", *_SCHEDULES], 4)),
    "schedule": (False, dict.fromkeys(_SCHEDULES, True)),
    "scaler": (False, {"fp16": True}),
}

RIVAL_WORDS = [["fp32", "fp16", "bf16"], ["fp32", "o1", "o2"], [*_STAGES], _SCHEDULES, [*MODELS]]
"""A setup has at most one word of each list."""
IMPLIED_WORDS = {
    **{word: ["dp"] for word in ("zero", *_STAGES)},
    **{"sp": ["tp"], "mastergrad": ["o2"]},
    **{name: sorted(model.always) for name, model in MODELS.items()},
    **{
        str(word): [*feature.implies, *filter(None, map(_NEEDED_WORDS.get, feature.needs))]
        for word, feature in FEATURES.items()
    },
}


def bug_data(bug: KnownBug, paddle_version: str) -> dict[str, object]:
    """Return a bug as assets/bugs.js reads it."""
    setups = [_condition(ast.parse(setup, mode="eval").body) for setup in bug.setups]
    return {name: getattr(bug, name) for name in _TEXTS} | {
        "is_in_this_paddle": bug.is_in(paddle_version),
        "condition": {"any": setups} if setups else {"all": []},
        "ops": sorted({*bug.calls, *(op for sign in bug.op_signs for op in sign.ops)}),
        "is_of_ops": bool(bug.op_signs and not bug.signs),
        "is_of_any_op": any(not sign.ops for sign in bug.op_signs),
        "device": re.sub(r"As for `([\w-]+)`\.", lambda id: BUGS_BY_ID[id[1]].device, bug.device),
        "reproducer": bug.reproducer.read_text("utf-8"),
        "command": bug.command(bug.reproducer.name),
        "patch": _patch_text(bug) if bug.has_fix else "",
    }


def _condition(node: ast.expr, is_negated: bool = False) -> Condition:
    """Restate a sign's expression in the words of case names. What is unclear counts as met."""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return _condition(node.operand, not is_negated)
    if isinstance(node, ast.BoolOp):
        key = "all" if isinstance(node.op, ast.And) != is_negated else "any"
        return {key: [_condition(part, is_negated) for part in node.values]}
    names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    if len(names) != 1:
        return {"all": []}
    (name,) = names

    def holds(value: object) -> bool:
        return traits.may_hold(ast.unparse(node), {name: value}) != is_negated

    if name == "own_model" or name in traits.MODEL_TRAITS:  # a user's model may have any trait
        owners = traits.MODEL_TRAITS.get(name, [])
        return {"lacks": [model for model in MODELS if not holds(model in owners)]}
    plain, values = _TRAIT_VALUES.get(name, (False, {name.lower(): True}))
    differing = [word for word, value in values.items() if holds(value) != holds(plain)]
    return {"has": differing} if differing and not holds(plain) else {"lacks": differing}


def _patch_text(bug: KnownBug) -> str:
    """Write the fix's edits in the style of a diff, under the function that each one changes."""
    lines = []
    for edit in patching.lookup(bug.id).edits:
        lines.append(f"@@ {edit.module}: {edit.function} @@")
        lines += [f"-{line}" for line in edit.old.strip("\n").splitlines()]
        lines += [f"+{line}" for line in edit.new.strip("\n").splitlines()]
    return "\n".join(lines)
