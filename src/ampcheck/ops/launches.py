"""Runs trials on ranks, many to a launch, and finds the trial at which a launch ended."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ampcheck import codec
from ampcheck.launch import Job, Launcher, RankFailure
from ampcheck.ops import journal
from ampcheck.ops.journal import Entry
from ampcheck.ops.property import Fault, compare, raised_in
from ampcheck.ops.trials import Trial
from ampcheck.patches import patching


class Outcome(NamedTuple):
    trial: Trial
    fault: Fault | None
    usage: float = 0.0
    digest: bytes = b""


@dataclass(frozen=True)
class Launches:
    launcher: Launcher
    scratch: Path
    patches: Sequence[str] = ()

    def run(
        self, trials: Sequence[Trial], logs: Path | None, stall_seconds: float | None
    ) -> tuple[list[Outcome], bool]:
        """One launch of trials with the same mesh, and whether it lived to its end.

        If not, the last outcome is that of the trial which ended it.
        """
        ranks, failure = trials[0].ranks, None
        self.scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            for rank in range(ranks):
                os.mkfifo(Path(folder, f"inbox{rank}"))
            payload: dict[str, Any] = {"folder": folder, "patches": patching.compiled(self.patches)}
            payload["trials"] = [trial.to_payload() for trial in trials]
            job = Job(
                "ampcheck.ops.rank:run",
                payload,
                ranks,
                logs,
                needs_bf16=any("bf16" in trial.precision for trial in trials),
                needs_fp16=any("fp16" in trial.precision for trial in trials),
                stall_seconds=stall_seconds,
            )
            try:
                self.launcher.run(job)
            except RankFailure as error:
                failure = error
            journals = [journal.read(journal.file_of(Path(folder), rank)) for rank in range(ranks)]
        outcomes = list(_outcomes(trials, journals))
        if failure:
            last = min(len(outcomes), len(trials) - 1)
            # A rank that raises alone leaves its peers waiting.
            raised = raised_in([entries[last] if entries[last:] else {} for entries in journals])
            said = f"{failure.summary}\n{failure.details}" if failure.kind == "raised" else ""
            ending = Fault(failure.kind, "", said or failure.summary)
            outcomes[last:] = [Outcome(trials[last], raised or ending)]
        return outcomes, not failure


def _outcomes(trials: Sequence[Trial], journals: Sequence[Sequence[Entry]]) -> Iterator[Outcome]:
    references: dict[Any, Entry] = {}
    for trial, *entries in zip(trials, *journals, strict=False):
        reference = references.setdefault(
            (trial.sample, trial.precision), entries[0].pop("reference", {})
        )
        if raised := raised_in([reference]):
            message = f"on one rank too, {raised.message}"
            yield Outcome(trial, Fault("reference", raised.where, message, raised.exception))
        else:
            digest = hashlib.sha256(codec.encode([one["tensors"] for one in entries])).digest()
            yield Outcome(trial, *compare(entries, reference, trial.precision), digest)
