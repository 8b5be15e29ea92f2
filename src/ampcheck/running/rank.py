"""The entry point of the ranks that train a case."""

import contextlib
from pathlib import Path

from ampcheck import codec
from ampcheck.patches import patching
from ampcheck.record.trace import RankRecord
from ampcheck.running.op_audit import auditing
from ampcheck.running.op_warnings import noting
from ampcheck.running.runs import RankOrders
from ampcheck.train.choice import new_trainer


def train(payload: object) -> RankRecord | None:
    """Carry out the `RankOrders` in `payload`. Unless it is an audit, return this rank's record."""
    orders = codec.convert(payload, RankOrders)
    patching.install(orders.patches)
    with noting(Path(orders.op_calls_file)) if orders.op_calls_file else contextlib.nullcontext():
        trainer = new_trainer(orders.spec)
        if not orders.audit:
            trainer.run()
            return trainer.record()
        trainer.run_steps(orders.audit.step)
        with auditing(orders.audit, lambda: [trainer.network]):
            trainer.run_steps(orders.audit.step + 1)
    return None
