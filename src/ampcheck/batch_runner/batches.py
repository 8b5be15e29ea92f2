"""Divides a session's tests into batches, and judges each batch once for all xdist workers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ampcheck import codec, once
from ampcheck.checks.verdict import Verdict

_FIRST_ALONE = 2
"""So many tests run alone, so that `-x` need not wait for a batch in which every test hangs."""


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
            key = [self.kind, *batch]
            file = once.compute_once(self.scratch, key, lambda: codec.encode(self.judge(batch)))
            verdicts = codec.convert(codec.decode(file.read_bytes()), list[Verdict])
            self._verdicts.update(zip(batch, verdicts, strict=True))
        return self._verdicts[test]

    def _batch_of(self, test: str) -> Sequence[str]:
        shared = self.tests[_FIRST_ALONE:]
        if once.mapped_test() or test not in shared:
            return [test]
        # Neighbours go to different batches, so that xdist's workers need not wait for each other.
        count = math.ceil(len(shared) / self.size)
        return shared[shared.index(test) % count :: count]
