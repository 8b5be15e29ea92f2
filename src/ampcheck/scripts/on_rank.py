"""The ranks' entry point. It runs the script, and watches it once it has imported Paddle."""

import contextlib
import os
import random
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ampcheck import codec
from ampcheck.launch.rank import leave
from ampcheck.launch.script import run_script
from ampcheck.record.trace import RankRecord
from ampcheck.scripts.changes import Change
from ampcheck.scripts.input_log import InputLog
from ampcheck.scripts.orders import OP_CALLS, ScriptOrders
from ampcheck.scripts.wrapping import reporting_crashes


def run(payload: dict[str, object]) -> list[RankRecord]:
    """Return a record for each optimizer that stepped. The script is stopped after enough steps."""
    orders = codec.convert(payload["orders"], ScriptOrders)
    rank = int(os.environ.get("PADDLE_TRAINER_ID", 0))
    seed = (orders.seed + rank) % 2**31
    random.seed(seed)
    np.random.seed(seed)
    log = InputLog(Path(orders.scratch, f"inputs-rank{rank}"), records=not orders.is_rerun)
    log.repeat_seeds()
    collectors: list[Callable[[], Sequence[RankRecord]]] = []

    def watch() -> None:
        import paddle

        from ampcheck.scripts.amp_off import force_amp_off
        from ampcheck.scripts.watcher import Watcher

        paddle.seed(seed)
        if orders.forces_fp32:
            force_amp_off()
        if not orders.is_rerun:
            from ampcheck.running.op_warnings import noting

            until_exit.enter_context(noting(Path(orders.scratch, OP_CALLS)))
        watcher = Watcher(orders, log, leave)
        watcher.install()
        collectors.append(watcher.finish)
        if "change" in payload:
            from ampcheck.scripts.overrides import Overrides

            Overrides(codec.convert(payload["change"], Change), orders).install(until_exit)

    with contextlib.ExitStack() as until_exit:
        run_script(payload, after_import=reporting_crashes(watch))
    return [record for collect in collectors for record in reporting_crashes(collect)()]
