"""Judges contracts. Many share a launch, but one fails only if it also fails when run alone."""

import shlex
import shutil
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from ampcheck import known_bugs
from ampcheck.batch_runner.runner import BatchResults, BatchRunner, TaskResult
from ampcheck.checks.outcome import conclude
from ampcheck.checks.verdict import Facts, Finding, Verdict
from ampcheck.contracts.catalogue import SETUPS, Contract, all_contracts
from ampcheck.contracts.claims import NO_ERROR, Claim, findings_of
from ampcheck.launch import paddle_build
from ampcheck.paddle_versions import is_within
from ampcheck.running.runner import Runner


@dataclass(frozen=True)
class _ContractTask:
    test: str
    setup: str
    contract: Contract = field(compare=False)

    @property
    def ranks(self) -> int:
        return SETUPS[self.setup].ranks

    @property
    def needs(self) -> tuple[str, ...]:
        return (SETUPS[self.setup].dtype,)

    def to_payload(self) -> list[str]:
        return [f"{self.contract.file}:{self.contract.function}", self.setup]


def judge_contracts(
    runner: Runner, contracts: Sequence[str | Contract], setups: Collection[str] = SETUPS
) -> list[Verdict]:
    """Return a verdict for each contract, given as itself or by its name in the suite."""
    chosen = [all_contracts()[each] if isinstance(each, str) else each for each in contracts]
    started, judge = time.monotonic(), _Judge(runner, setups)
    if len(chosen) > 1:
        judge.run_together(chosen)
    shared_seconds = time.monotonic() - started
    verdicts = [judge.verdict_of(contract) for contract in chosen]
    for verdict in verdicts:
        verdict.seconds += shared_seconds / len(verdicts)
    return verdicts


class _Judge:
    def __init__(self, runner: Runner, setups: Collection[str]) -> None:
        self._runner, self._setups, self._settings = runner, setups, runner.settings
        self._version = paddle_build().version
        self._shared: dict[_ContractTask, TaskResult] = {}

    def run_together(self, contracts: Sequence[Contract]) -> None:
        tasks = [task for contract in contracts for task in self._tasks_of(contract)]
        for setup in self._setups:
            self._shared |= self._run([task for task in tasks if task.setup == setup]).finished

    def verdict_of(self, contract: Contract) -> Verdict:
        started = time.monotonic()
        verdict = Verdict(f"contract-{contract.name}", "pass", kind="test")
        logs, unavailable = self._runner.log_root / verdict.case, []
        for task in self._tasks_of(contract):
            part = self._judge(task, self._shared[task]) if task in self._shared else None
            # An earlier contract of the shared launch may have left Paddle in a bad state.
            if part is None or not _is_explained(part):
                alone = self._run([task], logs / task.setup)
                if alone.unavailable:
                    unavailable.append(f"{task.setup} cannot run here: {alone.unavailable[task]}")
                    continue
                part = self._judge(task, alone.finished[task])
                failure = alone.finished[task].failure
                if failure and failure.kind == "hung" and not _is_explained(part):
                    _merge(part, into=verdict)
                    break  # each further setup may hang as long
            _merge(part, into=verdict)
        if self._settings.strict:
            verdict.findings += [Finding("run", "unavailable", why) for why in unavailable]
        skip_reason = ""
        if not self._is_supported(contract):
            skip_reason = f"{contract.name} needs Paddle {contract.since} or later"
        elif unavailable and not verdict.checks_run:
            skip_reason = unavailable.pop(0)
        conclude(verdict, skip_reason=skip_reason)
        verdict.notes += [*unavailable, contract.promise]
        if verdict.verdict in ("fail", "error", "inconclusive"):
            verdict.log_dir = str(logs)
        else:
            shutil.rmtree(logs, ignore_errors=True)
        verdict.patches = list(self._runner.patches)
        options = [f"--amp-patch={name}" for name in verdict.patches]
        verdict.command = shlex.join(["ampcheck", "test", contract.test_id, *options])
        verdict.seconds = time.monotonic() - started
        return verdict

    def _is_supported(self, contract: Contract) -> bool:
        return is_within(self._version, f">={contract.since}")

    def _tasks_of(self, contract: Contract) -> list[_ContractTask]:
        setups = contract.setups if self._is_supported(contract) else []
        return [_ContractTask(contract.name, s, contract) for s in setups if s in self._setups]

    def _run(
        self, tasks: Sequence[_ContractTask], logs: Path | None = None
    ) -> BatchResults[_ContractTask]:
        runs = self._runner.runs
        batch_runner = BatchRunner(runs.launcher, runs.scratch, self._runner.patches)
        return batch_runner.run("ampcheck.contracts.rank:run", tasks, logs, runs.stall_seconds)

    def _judge(self, task: _ContractTask, result: TaskResult) -> Verdict:
        """Return the findings and results of one setup, labelled with their known bugs."""
        part = Verdict(task.test, "pass", checks_run=[f"contracts/{task.test}"])
        by_rank = cast(list[list[tuple[str, object, object]] | None], result.entries)
        claims = [Claim(rank, *row) for rank, rows in enumerate(by_rank) for row in rows or ()]
        if (failure := result.failure) and failure.kind == "raised":
            # The contract's own exceptions are claims, so this is the harness's or a patch's.
            part.findings.append(Finding("run", "raised", str(failure), facts=Facts(failure.facts)))
        elif failure:
            rank = min(failure.ranks, default=0)
            claims.append(Claim(rank, "the contract ends", failure.summary, NO_ERROR))
        elif not claims:
            message = f"the contract made no claim in {task.setup}. Narrow its `on`."
            part.findings.append(Finding("run", "no-evidence", message, inconclusive=True))
        part.findings += findings_of(task.test, task.setup, claims)
        patches, fixed = self._runner.patches, self._settings.fixed_bugs
        known_bugs.explain(part, SETUPS[task.setup], self._version, patches, fixed)
        label = next((f" {found.known_bug}" for found in part.findings if found.known_bug), "")
        for claim in claims:
            _keep_first_wrong(part.results, claim.text, claim.result.replace(":", f"{label}:", 1))
        return part


def _is_explained(part: Verdict) -> bool:
    return all(finding.known_bug for finding in part.findings)


def _merge(part: Verdict, into: Verdict) -> None:
    into.findings += part.findings
    into.checks_run = part.checks_run
    into.notes += [note for note in part.notes if note not in into.notes]
    for claim, result in part.results.items():
        _keep_first_wrong(into.results, claim, result)


def _keep_first_wrong(results: dict[str, str], claim: str, result: str) -> None:
    if results.get(claim, "right") == "right":
        results[claim] = result
