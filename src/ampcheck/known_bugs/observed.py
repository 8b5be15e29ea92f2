"""The wrong values and exceptions that were recorded for each bug, in its observed.json.

A file maps a subject ("OP|ARGUMENTS" or "CONTRACT|CLAIM") to fingerprints, and each fingerprint to
the variants that gave it: a trial's "PLACEMENTS|PRECISION", or a contract's setup.
"""

import functools
import json
from pathlib import Path

from ampcheck.own_suite import known_bugs_folder

Observations = dict[str, dict[str, list[str]]]

RELEASE = "3.3.1"
"""The Paddle release on which the ops were recorded."""
UNSUPPORTED = "unsupported"
"""Takes the place of a bug's id for the trials that Paddle refuses."""


def file_of(bug: str) -> Path:
    name = "unsupported.json" if bug == UNSUPPORTED else f"{bug}/observed.json"
    return known_bugs_folder() / name


@functools.cache
def record_of(bug: str) -> Observations:
    file = file_of(bug)
    return dict(json.loads(file.read_bytes())) if file.exists() else {}


def is_recorded(bug: str, subject: str, variant: str, fingerprint: str, tolerance: float) -> bool:
    from ampcheck.checks import fingerprints  # here, so that collecting tests loads no NumPy

    return any(
        variant in variants and fingerprints.agree(fingerprint, recorded, tolerance)
        for recorded, variants in record_of(bug).get(subject, {}).items()
    )


def breaks_claim(bug: str, claim: str, setup: str, fingerprint: str, tolerance: float) -> bool:
    """Return whether the bug is known to give a contract's claim this wrong result.

    The wrong value depends on the layout and the precision. In a setup that was not recorded, it
    is therefore enough that the bug breaks the same claim in another.
    """
    record = record_of(bug)
    if any(setup in setups for results in record.values() for setups in results.values()):
        return is_recorded(bug, claim, setup, fingerprint, tolerance)
    return claim in record
