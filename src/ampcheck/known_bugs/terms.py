"""What several entries say: the usual aftermaths, as codes of findings, and shared conditions."""

from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import MODELS
from ampcheck.checks.verdict import Finding, Verdict

DRIFT = ("loss/mismatch", "loss/validation")
WRONG_GRADIENTS = ("gradients/mismatch", *DRIFT)
REPLICAS_PART = tuple(
    f"replicas/{what}" for what in ("gradient", "weight", "master", "moment1", "moment2", "loss")
)
COPIES_PART = tuple(
    f"tied/{what}" for what in ("gradient", "weight", "master", "moment1", "moment2")
)
NAN_WEIGHTS = (
    *("scaling/too-few-steps", "scaling/schedule", "loss/no-learning"),
    *("updates/weight", "updates/moment1", "updates/moment2", *WRONG_GRADIENTS),
)
IN_THE_TWIN = r"\[static/(loss|gradient)\]"
"""The symptom of a dygraph bug in a static case: only its dygraph twin goes wrong."""


def is_tied(case: Case) -> bool:
    return case.has("tied") or (case.model in MODELS and "tied" in MODELS[case.model].always)


def has_bias(finding: Finding, verdict: Verdict) -> bool:
    return f"{(finding.parameter or '').rpartition('.')[0]}.bias" in verdict.layer_errors
