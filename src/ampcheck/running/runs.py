"""Turns a RunSpec into a Trace, and trains a run that several cases need only once."""

import functools
import hashlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from msgspec import structs

from ampcheck import codec
from ampcheck.cases.orders import ReplayOrders
from ampcheck.cases.recipe import TRAINING_MODULES, RunSpec
from ampcheck.files import write_atomically
from ampcheck.launch import Job, Launcher, lines
from ampcheck.patches import patching
from ampcheck.record.copies import merge_copies
from ampcheck.record.trace import Trace

__all__ = ["TRAINING_MODULES", "Runs", "payload_of"]

_MOST_HELPERS = 3  # each holds a model of its own


class Runs:
    """`scratch` must be new for each session: that is what keeps stale baselines out."""

    def __init__(
        self,
        launcher: Launcher,
        scratch: Path,
        stall_seconds: float | None = None,
        on_progress: Callable[[str], None] | None = None,
        notify: Callable[[str], None] = print,
    ) -> None:
        self.notify = notify
        self.launcher, self.scratch = launcher, scratch
        self.stall_seconds, self.on_progress = stall_seconds, on_progress
        self._read = functools.lru_cache(maxsize=8)(_read_trace)

    def fresh(self, spec: RunSpec, log_dir: Path) -> Trace:
        return merge_copies(Trace.from_records(self.records(spec, log_dir)))

    def shared(self, spec: RunSpec, log_dir: Path) -> Trace:
        """The first process to ask trains it, while other xdist workers wait."""
        # While `ampcheck pr` maps which lines each test runs, each must train its own.
        test = "" if lines.ONLY in os.environ else os.getenv(lines.OF_JOBS, "")
        key = codec.canonical([spec, test])
        file = self.scratch / hashlib.sha256(key).hexdigest()[:32]
        if not file.exists():
            self.scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(file.with_suffix(".lock")):
                if not file.exists():
                    write_atomically(file, codec.encode(self.records(spec, log_dir)))
        return self._read(file)

    def records(self, spec: RunSpec, log_dir: Path) -> list[dict[str, Any]]:
        progress = self.on_progress
        is_reference = spec.is_baseline and spec.case.ranks == 1 and not spec.checkpoint
        parts = self._parts(spec)
        if parts > 1 and spec.replay:
            spec = replace(spec, replay=structs.replace(spec.replay, parts=parts))
        job = Job(
            target="ampcheck.running.rank:train",
            payload=payload_of(spec),
            ranks=spec.case.ranks * parts,
            apart=parts > 1,
            log_dir=log_dir,
            name=spec.case.name,
            needs_bf16=spec.case.dtype == "bf16",
            needs_fp16=spec.case.dtype == "fp16",
            shares=repr((spec.patches, spec.source)) if is_reference else None,
            stall_seconds=spec.stall_seconds or self.stall_seconds,
            on_progress=progress and (lambda note: progress(f"{spec.case}: {note}")),
        )
        records = list(self.launcher.run(job))
        if parts == 1:
            return records
        by_draw = zip(*(record["noisy"] for record in records), strict=True)
        return [{**records[0], "noisy": [next(filter(None, draw)) for draw in by_draw]}]

    def _parts(self, spec: RunSpec) -> int:
        """Among how many processes a replay on one rank shares out its passes."""
        noise = spec.replay.noise if isinstance(spec.replay, ReplayOrders) else None
        draws = noise.draws if noise else 0
        return 1 + min(draws, self.launcher.idle_cores, _MOST_HELPERS) * (spec.case.ranks == 1)


def payload_of(spec: RunSpec) -> dict[str, Any]:
    return {"spec": spec, "patches": patching.compiled(spec.patches)}


def _read_trace(file: Path) -> Trace:
    return Trace.from_records(codec.decode(file.read_bytes()))
