"""The ranks' entry point. It runs the script, and watches it once it has imported Paddle."""

from __future__ import annotations

import contextlib
import os
import random
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ampcheck import codec
from ampcheck.errors import AmpcheckError
from ampcheck.files import write_atomically
from ampcheck.launch.rank import leave
from ampcheck.launch.script import run_script
from ampcheck.launch.spawning import take_role
from ampcheck.scripts import determinism, imports
from ampcheck.scripts.changes import Change
from ampcheck.scripts.input_log import InputLog
from ampcheck.scripts.launching import last_records_file
from ampcheck.scripts.orders import EARLY_NOTES, OP_CALLS, ScriptOrders
from ampcheck.scripts.wrapping import is_inside_wrapper, reporting_crashes

if TYPE_CHECKING:
    from ampcheck.scripts.training import TrainingRecord

if "paddle" in sys.modules:  # this is the fork server, whose imports serve every run
    import ampcheck.running.op_warnings
    import ampcheck.scripts.watcher  # noqa: F401

_SECONDS_FOR_PEERS = 3


def run(payload: dict[str, object]) -> list[TrainingRecord]:
    """Return a record for each optimizer that stepped. The script is stopped after enough steps."""
    role = take_role(bool(payload.get("may_spawn")))
    orders = codec.convert(payload["orders"], ScriptOrders)
    rank = int(os.environ.get("PADDLE_TRAINER_ID", 0))
    seed = (orders.seed + rank) % 2**31
    script = codec.convert(payload["argv"], list[bytes])[0]
    imports.ImportedPaddle(orders.paddle_flags, orders.scratch).install(os.fsdecode(script))
    imports.share_bytecode(orders.scratch)
    determinism.before_import()
    random.seed(seed)
    np.random.seed(seed)
    log = InputLog(Path(orders.scratch, f"inputs-{role.name}{rank}"), records=not orders.is_rerun)
    log.repeat_seeds()
    collectors: list[Callable[[], Sequence[TrainingRecord]]] = []

    def watch() -> None:
        import paddle

        from ampcheck.scripts.amp_off import force_amp_off
        from ampcheck.scripts.watcher import Watcher

        determinism.after_import(paddle)
        paddle.seed(seed)
        if orders.forces_fp32:
            force_amp_off()
        if orders.mode == "noisy":
            paddle.jit.enable_to_static(False)  # a compiled graph cannot draw new noise
        if not orders.is_rerun:
            from ampcheck.running.op_warnings import noting

            until_exit.enter_context(noting(Path(orders.scratch, OP_CALLS)))
        watcher = Watcher(orders, log, leave, role.note_step)
        watcher.install()
        collectors.append(watcher.finish)
        if orders.audit:
            from ampcheck.running.op_audit import watch_buffers

            watch_buffers(orders.audit)
        if "change" in payload:
            from ampcheck.scripts.overrides import Overrides

            Overrides(codec.convert(payload["change"], Change), orders).install(until_exit)

    def records() -> list[TrainingRecord]:
        return [record for collect in collectors for record in reporting_crashes(collect)()]

    def on_failure(error: BaseException) -> None:
        # An error inside a pass or an update leaves that step's record incomplete.
        if not (orders.is_rerun or isinstance(error, AmpcheckError) or is_inside_wrapper(error)):
            _save_last_records(orders, rank, records())

    with contextlib.ExitStack() as until_exit:
        run_script(payload, reporting_crashes(watch), on_failure)
    return records()


def _save_last_records(orders: ScriptOrders, rank: int, records: list[TrainingRecord]) -> None:
    """Save the steps of a script that fails, and let ranks that fail with it save theirs."""
    for record in records:
        if record.notes.dropped_losses:  # this is all that is left if only this rank fails
            write_atomically(Path(orders.scratch, EARLY_NOTES), codec.encode(record.notes))
    write_atomically(last_records_file(orders, rank), codec.encode(records))
    ranks = range(int(os.environ.get("PADDLE_TRAINERS_NUM", 1)))
    deadline = time.monotonic() + _SECONDS_FOR_PEERS * bool(records)
    for file in (last_records_file(orders, peer) for peer in ranks):
        while not file.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
