"""The entry point of the ranks that train a case."""

from typing import Any

from ampcheck import codec
from ampcheck.cases.orders import AuditOrders
from ampcheck.cases.recipe import RunSpec
from ampcheck.patches import patching
from ampcheck.record.trace import RankRecord
from ampcheck.running.op_audit import auditing
from ampcheck.train.choice import new_trainer


def train(payload: dict[str, Any]) -> RankRecord:
    """Train the run in `payload`, which `runs.payload_of` made, and return this rank's record."""
    patching.install(payload["patches"])
    trainer = new_trainer(codec.convert(payload["spec"], RunSpec))
    trainer.run()
    return trainer.record()


def audit(payload: dict[str, Any]) -> None:
    """Train the run up to the step in `payload["audit"]`, and audit that step's ops."""
    patching.install(payload["patches"])
    orders = codec.convert(payload["audit"], AuditOrders)
    trainer = new_trainer(codec.convert(payload["spec"], RunSpec))
    trainer.run_steps(orders.step)
    with auditing(orders, lambda: [trainer.network]):
        trainer.run_steps(orders.step + 1)
