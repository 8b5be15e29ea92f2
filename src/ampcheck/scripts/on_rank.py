"""What each rank runs: the script, watched from the moment that it imports Paddle."""

import contextlib
import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ampcheck import codec
from ampcheck.launch.rank import leave
from ampcheck.launch.script import run_script
from ampcheck.scripts.input_log import InputLog
from ampcheck.scripts.orders import OP_CALLS, Orders
from ampcheck.scripts.wrapping import reporting_crashes


def run(payload: dict[str, Any]) -> list[dict[str, Any]]:
    """A record for each optimizer that stepped. After enough steps, the script is just left."""
    orders = codec.convert(payload["orders"], Orders)
    rank = int(os.environ.get("PADDLE_TRAINER_ID", 0))
    seed = (orders.seed + rank) % 2**31
    random.seed(seed)
    np.random.seed(seed)
    log = InputLog(Path(orders.scratch, f"inputs-rank{rank}"), records=orders.mode == "script")
    log.repeat_seeds()
    collectors: list[Callable[[], list[dict[str, Any]]]] = []

    def watch() -> None:
        import paddle

        from ampcheck.scripts.reference import force_amp_off
        from ampcheck.scripts.watcher import Watcher

        paddle.seed(seed)
        if orders.mode != "script":
            force_amp_off()
        else:
            from ampcheck.running.op_warnings import noting

            ends.enter_context(noting(Path(orders.scratch, OP_CALLS)))
        watcher = Watcher(orders, log, leave)
        watcher.install()
        collectors.append(watcher.records)

    with contextlib.ExitStack() as ends:
        run_script(payload, after_import=reporting_crashes(watch))
    return [record for collect in collectors for record in reporting_crashes(collect)()]
