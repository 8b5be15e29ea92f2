"""Compares what Paddle gave with what a contract expects."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ampcheck.checks import fingerprints
from ampcheck.checks.verdict import Finding
from ampcheck.thresholds import CONTRACT_ATOL, FP32_MATCH_RTOL

NO_ERROR = "no error"
"""The expected value of a claim that stands for an exception or a crash."""
_LONGEST_LITERAL_FINGERPRINT = 8
_VALUES_SHOWN = 16


class Claim(NamedTuple):
    """What a contract yielded on one rank. The values are numbers, text, or lists of them."""

    rank: int
    text: str
    actual: object
    wanted: object

    @property
    def holds(self) -> bool:
        return _agree(self.actual, self.wanted)

    @property
    def result(self) -> str:
        """The claim's entry in `Verdict.results`."""
        if self.holds:
            return "right"
        return f"{'crashes' if self.wanted == NO_ERROR else 'wrong'}: {_fingerprint(self.actual)}"


def findings_of(contract: str, setup: str, claims: Sequence[Claim]) -> list[Finding]:
    """Return one finding if any claim is broken. Its fact "broken" lists their values."""
    broken = [claim for claim in claims if not claim.holds]
    if not broken:
        return []
    first, count = broken[0], len({claim.text for claim in broken})
    got = dict.fromkeys((claim.text, _fingerprint(claim.actual)) for claim in broken)
    message = (
        f'"{first.text}" does not hold in {setup}: got {_shown(first.actual)}, '
        f"not {_shown(first.wanted)}" + (f" (and {count - 1} more)" if count > 1 else "")
    )
    finding = Finding(
        "contracts",
        contract,
        message,
        ranks=tuple(sorted({claim.rank for claim in broken})),
        facts={"claim": first.text, "count": count, "broken": json.dumps(list(got))},
    )
    return [finding]


def _agree(actual: object, wanted: object) -> bool:
    if isinstance(actual, list) and isinstance(wanted, list):
        return len(actual) == len(wanted) and all(map(_agree, actual, wanted))
    if isinstance(actual, int | float) and isinstance(wanted, int | float):
        return math.isclose(actual, wanted, rel_tol=FP32_MATCH_RTOL, abs_tol=CONTRACT_ATOL)
    return actual == wanted


def _fingerprint(actual: object) -> str:
    if isinstance(actual, str):
        return fingerprints.of_error(actual)
    leaves = list(_leaves(actual))
    has_floats = any(isinstance(leaf, float) for leaf in leaves)
    if len(leaves) <= _LONGEST_LITERAL_FINGERPRINT and not has_floats:
        return str(actual)
    numbers = [leaf for leaf in leaves if isinstance(leaf, int | float)]
    words = [str(leaf) for leaf in leaves if not isinstance(leaf, int | float)]
    return ", ".join([*words, fingerprints.of_values(numbers)])


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _shown(value: object) -> str:
    if isinstance(value, list):
        more = ", ..." if len(value) > _VALUES_SHOWN else ""
        return f"[{', '.join(map(_shown, value[:_VALUES_SHOWN]))}{more}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
