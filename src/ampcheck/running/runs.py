"""Turns a RunSpec into a Trace, and trains a run that several cases need only once."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from msgspec import Struct, structs

from ampcheck import codec
from ampcheck.cases.orders import AuditOrders, ReplayOrders
from ampcheck.cases.recipe import RunSpec
from ampcheck.launch import Job, Launcher
from ampcheck.once import compute_once
from ampcheck.patches import patching
from ampcheck.record.copies import merge_copies
from ampcheck.record.trace import ReplayRecord, Trace

TRAIN = "ampcheck.running.rank:train"
_MOST_EXTRA_PROCESSES = 3  # each holds a model of its own


class RankOrders(Struct):
    """The payload of `rank.train`."""

    spec: RunSpec
    patches: patching.Compiled
    audit: AuditOrders | None = None
    """Train only up to one step, and compare each of its ops with fp32."""
    op_calls_file: str = ""
    """Where to note the calls of ops that meet a known bug."""


class Runs:
    """`scratch` must be new for each session, so that no stale baseline is read from it."""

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
        """Train the run only once for all of xdist's workers."""
        file = compute_once(self.scratch, spec, lambda: codec.encode(self.records(spec, log_dir)))
        return self._read(file)

    def records(self, spec: RunSpec, log_dir: Path) -> list[ReplayRecord]:
        progress = self.on_progress
        parts = self._parts(spec)
        if parts > 1 and spec.replay:
            spec = replace(spec, replay=structs.replace(spec.replay, parts=parts))
        job = Job(
            target=TRAIN,
            payload=payload_of(spec),
            ranks=spec.case.ranks * parts,
            apart=parts > 1,
            log_dir=log_dir,
            name=spec.case.name,
            needs=[spec.case.dtype, *["flash attention"] * spec.case.has("flashattn")],
            stall_seconds=spec.stall_seconds or self.stall_seconds,
            on_progress=progress and (lambda note: progress(f"{spec.case}: {note}")),
        )
        records = codec.convert(self.launcher.run(job), list[ReplayRecord])
        if parts == 1:
            return records
        by_draw = zip(*(record.noisy for record in records), strict=True)
        return [replace(records[0], noisy=[next(filter(None, draw)) for draw in by_draw])]

    def _parts(self, spec: RunSpec) -> int:
        """Return the number of processes that share the noisy passes of a one-rank replay."""
        noise = spec.replay.noise if isinstance(spec.replay, ReplayOrders) else None
        if not noise or spec.case.ranks > 1:
            return 1
        return 1 + min(noise.draws, self.launcher.idle_cores, _MOST_EXTRA_PROCESSES)


def payload_of(
    spec: RunSpec, audit: AuditOrders | None = None, op_calls_file: str = ""
) -> RankOrders:
    return RankOrders(spec, patching.compiled(spec.patches), audit, op_calls_file)


def _read_trace(file: Path) -> Trace:
    return Trace.from_records(codec.convert(codec.decode(file.read_bytes()), list[object]))
