"""Adds to known_bugs/observed.json what the known bugs give in the installed Paddle, on CPU ranks.

Run it after a change to a sample, an experiment or a sign, and read the diff: whatever a sign
covers is recorded, a regression included. Delete an entry that no longer applies.
"""

import argparse
import json
import tempfile
from pathlib import Path
from unittest import mock

from ampcheck.cases.support import checked_case
from ampcheck.known_bugs import observed
from ampcheck.launch import paddle_build
from ampcheck.ops import table
from ampcheck.ops.launches import Launches
from ampcheck.ops.sweep import Sweep
from ampcheck.running.session import open_runner
from ampcheck.settings import Settings

LAYOUTS = ("mlp-dp2", "mlp-tp2")
PRECISIONS = ("fp16-O1", "fp16-O2", "bf16-O1", "bf16-O2")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="ops, or cases with `contracts`; by default all")
    cases = [f"{layout}-{precision}-contracts" for layout in LAYOUTS for precision in PRECISIONS]
    names = parser.parse_args().names or [*cases, *table.OPS]
    ops = [name for name in names if name in table.OPS]
    if ops and paddle_build().version != observed.RELEASE:
        parser.error(f"the ops are recorded on Paddle {observed.RELEASE}. Name only cases.")
    is_recorded, recorded = observed.is_recorded, observed.recorded()

    def record(bug: str, name: str, fingerprint: str, tolerance: float) -> bool:
        if not is_recorded(bug, name, fingerprint, tolerance):
            recorded.setdefault(bug, {}).setdefault(name, []).append(fingerprint)
        return True

    with (
        mock.patch.object(observed, "is_recorded", record),
        tempfile.TemporaryDirectory() as folder,
        open_runner(Settings(device="cpu"), Path(folder), preload=["ampcheck.ops.rank"]) as runner,
    ):
        runner.diagnose = False
        verdicts = [runner.judge(checked_case(name)) for name in names if name not in ops]
        for tier in ("pr", "full"):
            launches = Launches(runner.runs.launcher, Path(folder, tier))
            verdicts += map(Sweep(launches, Settings(tier=tier), runner.log_root, ops).judge, ops)
    for verdict in verdicts:
        for finding in verdict.findings:
            if not finding.known_bug:
                print(f"{verdict.case}: no sign covers {finding}")
    observed.FILE.write_text(_dumped(recorded))


def _dumped(recorded: dict[str, dict[str, list[str]]]) -> str:
    """One line for each trial or claim."""
    bugs = []
    for bug, seen in sorted(recorded.items()):
        lines = (f"  {json.dumps(name)}: {json.dumps(seen[name])}" for name in sorted(seen))
        bugs.append(f"{json.dumps(bug)}: {{\n" + ",\n".join(lines) + "\n}")
    return "{\n" + ",\n".join(bugs) + "\n}\n"


if __name__ == "__main__":
    main()
