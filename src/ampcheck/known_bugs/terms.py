"""What several entries say: the usual aftermaths, as codes of findings."""

from ampcheck.case import Case
from ampcheck.models import MODELS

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


def is_tied(case: Case) -> bool:
    return case.has("tied") or (case.model in MODELS and "tied" in MODELS[case.model].always)
