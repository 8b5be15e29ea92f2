"""Each feature of a case had an effect. A run that ignored one would still equal its twin."""

from ampcheck.checks.evidence import Evidence, Results, given
from ampcheck.checks.needs import Scope, Stage, declare

_HAS_MARKS = Scope(
    "features that Paddle could ignore", lambda e: e.case is not None and bool(e.case.marks())
)


@declare("features", Stage.FEATURES, _HAS_MARKS)
def check(evidence: Evidence) -> Results:
    seen = {mark for rank in evidence.trace.ranks for mark in rank.probes.marks}
    for word, marks in given(evidence.case).marks().items():
        if absent := [mark for mark in marks if mark not in seen]:
            message = f"{word} had no effect: no rank shows {' or '.join(absent)}"
            yield evidence.finding("features/ignored", message, facts={"feature": word})
