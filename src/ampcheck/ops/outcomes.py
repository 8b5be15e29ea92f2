"""Turns what the ranks wrote for each trial into that trial's outcome."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from ampcheck import codec
from ampcheck.batch_runner.runner import TaskResult
from ampcheck.ops.entries import TrialEntry
from ampcheck.ops.property import TrialFailure, compare, raised_in
from ampcheck.ops.table import Sample
from ampcheck.ops.trials import OpTrial


class TrialOutcome(NamedTuple):
    trial: OpTrial
    fault: TrialFailure | None
    usage: float = 0.0
    """The largest error, as a share of its bound."""
    digest: bytes = b""


def outcomes_of(results: Mapping[OpTrial, TaskResult]) -> dict[OpTrial, TrialOutcome]:
    """Compare each trial with its one-rank reference. `results` are in the order that they ran."""
    outcomes: dict[OpTrial, TrialOutcome] = {}
    references: dict[tuple[Sample, str], TrialEntry] = {}
    for trial, result in results.items():
        entries = [codec.convert(entry or {}, TrialEntry) for entry in result.entries]
        if failure := result.failure:
            message = str(failure) if failure.kind == "raised" else failure.summary
            # If only some ranks raised, that is why the others hung.
            fault = raised_in(entries) or TrialFailure(failure.kind, "", message)
            outcomes[trial] = TrialOutcome(trial, fault)
            continue
        key = trial.sample, trial.precision
        if "reference" in entries[0]:
            references[key] = entries[0]["reference"]
        outcomes[trial] = _compared(trial, entries, references[key])
    return outcomes


def _compared(trial: OpTrial, entries: list[TrialEntry], reference: TrialEntry) -> TrialOutcome:
    if raised := raised_in([reference]):
        message = f"on one rank too, {raised.message}"
        return TrialOutcome(
            trial, TrialFailure("reference", raised.where, message, raised.exception)
        )
    digest = hashlib.sha256(codec.encode([entry["tensors"] for entry in entries])).digest()
    return TrialOutcome(trial, *compare(entries, reference, trial.precision), digest)
