"""Divides a session's tests into batches, and judges each batch once for all xdist workers."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ampcheck import once
from ampcheck.checks.verdict import Verdict
from ampcheck.report.results import verdict_from_json, verdict_to_json


@dataclass
class BatchJudge:
    kind: str
    """Such as "ops". It keeps tests of different kinds apart in `scratch`."""
    tests: Sequence[str]
    """Every test of this kind that the session has selected."""
    size: int
    judge: Callable[[Sequence[str]], list[Verdict]]
    scratch: Path
    _verdicts: dict[str, Verdict] = field(default_factory=dict)

    def verdict_of(self, test: str) -> Verdict:
        if test not in self._verdicts:
            batch = self._batch_of(test)

            def judged() -> bytes:
                return json.dumps([*map(verdict_to_json, self.judge(batch))]).encode()

            file = once.compute_once(self.scratch, [self.kind, *batch], judged)
            verdicts = map(verdict_from_json, json.loads(file.read_bytes()))
            self._verdicts.update(zip(batch, verdicts, strict=True))
        return self._verdicts[test]

    def _batch_of(self, test: str) -> Sequence[str]:
        if once.mapped_test():
            return [test]
        # Neighbours go to different batches, so that xdist's workers need not wait for each other.
        count = math.ceil(len(self.tests) / self.size)
        return self.tests[self.tests.index(test) % count :: count]
