"""Records what the known bugs give in the installed Paddle, in each bug's observed.json.

Run it after a change to a sample, a contract or a sign, and read the diff: whatever a sign covers
is recorded, a regression included. Delete an entry that no longer applies.
"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

from ampcheck.batch_runner.runner import BatchRunner
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.contracts.catalogue import all_contracts
from ampcheck.contracts.judging import judge_contracts
from ampcheck.known_bugs import BUGS_BY_ID, observed
from ampcheck.launch import paddle_build
from ampcheck.ops import table
from ampcheck.ops.sweep import Sweep
from ampcheck.running.session import open_runner
from ampcheck.settings import Settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="ops or contracts; by default all")
    names = parser.parse_args().names or [*all_contracts(), *table.OPS]
    ops = [name for name in names if name in table.OPS]
    contracts = [name for name in names if name in all_contracts()]
    if unknown := sorted(set(names).difference(ops, contracts)):
        parser.error(f"{unknown[0]!r} is neither an op nor a contract.")
    if ops and paddle_build().version != observed.RELEASE:
        parser.error(f"the ops are recorded on Paddle {observed.RELEASE}. Name only contracts.")
    is_recorded, changed = observed.is_recorded, set()

    def record(bug: str, subject: str, variant: str, fingerprint: str, tolerance: float) -> bool:
        if not is_recorded(bug, subject, variant, fingerprint, tolerance):
            results = observed.record_of(bug).setdefault(subject, {})
            results.setdefault(fingerprint, []).append(variant)
            changed.add(bug)
        return True

    with (
        mock.patch.object(observed, "is_recorded", record),
        mock.patch.object(observed, "breaks_claim", record),
    ):
        verdicts = _judge(contracts, ops)
    for bug in changed:
        observed.file_of(bug).write_text(dumped(observed.record_of(bug)))
    for verdict in verdicts:
        for finding in verdict.findings:
            if not finding.known_bug:
                print(f"{verdict.case}: no sign covers {finding}")
            elif verdict.kind == "op":
                _write_missing_reproducer(finding.known_bug, finding)


def _judge(contracts: Sequence[str], ops: Sequence[str]) -> list[Verdict]:
    with (
        tempfile.TemporaryDirectory() as folder,
        open_runner(Settings(device="cpu"), Path(folder), preload=["ampcheck.ops.rank"]) as runner,
    ):
        verdicts = judge_contracts(runner, contracts)
        for tier in ("pr", "full"):
            batches = BatchRunner(runner.runs.launcher, Path(folder, tier))
            verdicts += map(Sweep(batches, Settings(tier=tier), runner.log_root, ops).judge, ops)
    return verdicts


def _write_missing_reproducer(name: str, finding: Finding) -> None:
    """Give a bug without a reproducer the script that ends an op's finding."""
    bug = BUGS_BY_ID[name]
    if not bug.reproducer.exists():
        script = finding.message.partition("\n\n")[2]
        bug.reproducer.write_text(f'"""{bug.title}."""\n\n{script}')
        print(f"Wrote {bug.reproducer}. Tidy it with `ruff format` and `ruff check --fix`.")


def dumped(record: observed.Observations) -> str:
    """Return JSON with one line for each fingerprint."""
    subjects = []
    for subject, results in sorted(record.items()):
        lines = sorted(
            f"  {json.dumps(fingerprint)}: {json.dumps(sorted(variants))}"
            for fingerprint, variants in results.items()
        )
        subjects.append(f"{json.dumps(subject)}: {{\n" + ",\n".join(lines) + "\n}")
    return "{\n" + ",\n".join(subjects) + "\n}\n"


if __name__ == "__main__":
    main()
