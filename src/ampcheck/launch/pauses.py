"""Measures the pauses between a job's heartbeats, so that `ampcheck pr` can detect a hang early.

Nothing is known of how long an arbitrary job's step may take, so the usual limits are generous. The
gate has timed the same job on the base, which gives a limit of a few seconds.
"""

import math

from ampcheck.launch.job import Job

_FACTOR = 3
_LEAST_SECONDS = 3.0

measured: dict[str, float] = {}
"""The longest pause of each job that this process has run, in seconds."""
on_base: dict[str, float] = {}
"""The same on the base's Paddle. Only the gate's pytest plugin fills it."""


def note(job: Job, seconds: float) -> None:
    measured[_key(job)] = max(measured.get(_key(job), 0.0), seconds)


def limit_of(job: Job) -> float:
    """Return how long the job may pause. One with its own `stall_seconds` gets no further limit."""
    if job.stall_seconds is not None or job.is_script:
        return math.inf
    return max(_FACTOR * on_base.get(_key(job), math.inf), _LEAST_SECONDS)


def _key(job: Job) -> str:
    return f"{job.target} {job.name}"
