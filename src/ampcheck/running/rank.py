"""The entry of the ranks that train."""

from typing import Any

from ampcheck.cases.recipe import RunSpec
from ampcheck.patches import patching
from ampcheck.train.choice import new_trainer


def train(payload: dict[str, Any]) -> dict[str, Any]:
    """What each rank runs: `runs.payload_of` a RunSpec in, this rank's record out."""
    patching.install(payload["patches"])
    trainer = new_trainer(RunSpec.from_payload(payload["spec"]))
    trainer.run()
    return trainer.record()
