"""Tests that a rerun repeated the first run, without which it is no reference."""

from collections.abc import Sequence

import numpy as np

from ampcheck import thresholds
from ampcheck.scripts.observed import Observed

_HOW_TO_REPEAT = (
    "ampcheck repeats seeds, DataLoader batches and paddle.to_tensor data. Make the script's other "
    "inputs the same in every run, and do not let its precision decide which batches it skips"
)


def difference(first: Observed, rerun: Observed | None, steps: Sequence[int]) -> str:
    """Return what the rerun did differently at these steps, with the fix, or ""."""
    if rerun is None or rerun.compared_steps != list(steps):
        return "took other steps. The script must take the same steps with AMP forced off"
    for step in steps:
        for first_steps, rerun_steps in zip(first.steps, rerun.steps, strict=True):
            facts, again = first_steps[step], rerun_steps[step]
            if facts.backwards != again.backwards or not _is_same_batch(facts.batch, again.batch):
                return f"saw another batch at step {step}. {_HOW_TO_REPEAT}"
            if facts.draws and facts.random_state != again.random_state:
                return f"drew other dropout masks at step {step}. Turn dropout off for this check"
    return ""


def _is_same_batch(left: Sequence[Sequence[float]], right: Sequence[Sequence[float]]) -> bool:
    """Inputs may differ a little, since a script may cast them or compute them under AMP."""
    if [*map(len, left)] != [*map(len, right)]:
        return False
    largest = thresholds.INPUT_LARGEST
    for pair in zip(left, right, strict=True):
        first, again = np.clip(np.nan_to_num(pair), -largest, largest)
        spread = np.linalg.norm(first - first.sum() / max(first.size, 1))
        size = np.linalg.norm(first)
        limit = thresholds.INPUT_SPREAD_SHARE * spread + thresholds.INPUT_SIZE_SHARE * size
        if np.linalg.norm(first - again) > limit:
            return False
    return True
