"""The entry of the ranks that train."""

from typing import Any

from ampcheck import codec
from ampcheck.cases.recipe import RunSpec
from ampcheck.patches import patching
from ampcheck.record.trace import RankRecord
from ampcheck.train.choice import new_trainer


def train(payload: dict[str, Any]) -> RankRecord:
    """What each rank runs: `runs.payload_of` a RunSpec in, this rank's record out."""
    patching.install(payload["patches"])
    trainer = new_trainer(codec.convert(payload["spec"], RunSpec))
    trainer.run()
    return trainer.record()
