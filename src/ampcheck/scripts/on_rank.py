"""What each rank runs: the script, watched from the moment that it imports Paddle."""

import contextlib
import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ampcheck.launch.rank import leave
from ampcheck.launch.script import run_script
from ampcheck.scripts.orders import OP_CALLS, Orders


def run(payload: dict[str, Any]) -> list[dict[str, Any]]:
    """A record for each optimizer that stepped. After enough steps, the script is just left."""
    orders = Orders(**payload["orders"])
    # As good as any seed that a script leaves to chance, and the same in the reference runs.
    seed = (orders.seed + int(os.environ.get("PADDLE_TRAINER_ID", 0))) % 2**31
    random.seed(seed)
    collectors: list[Callable[[], list[dict[str, Any]]]] = []

    def watch() -> None:
        import numpy as np
        import paddle

        from ampcheck.scripts.reference import force_amp_off
        from ampcheck.scripts.watcher import Watcher

        np.random.seed(seed)
        paddle.seed(seed)
        if orders.mode != "script":
            force_amp_off()
        else:
            from ampcheck.running.op_warnings import noting

            ends.enter_context(noting(Path(orders.scratch, OP_CALLS)))
        watcher = Watcher(orders, leave)
        watcher.install()
        collectors.append(watcher.records)

    with contextlib.ExitStack() as ends:
        run_script(payload, after_import=watch)
    return [record for collect in collectors for record in collect()]
