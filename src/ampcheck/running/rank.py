"""The entry of the ranks that train."""

from typing import Any

from ampcheck.cases.recipe import RunSpec
from ampcheck.train.choice import new_trainer


def train(payload: dict[str, Any]) -> dict[str, Any]:
    """What each rank runs: a RunSpec in, this rank's record out."""
    spec = RunSpec.from_payload(payload)
    if spec.patches:
        from ampcheck.patches import patching

        patching.apply(spec.patches)
    trainer = new_trainer(spec)
    trainer.run()
    return trainer.record()
