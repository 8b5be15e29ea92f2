"""Checks in NumPy that a trial's tensors, once joined, equal those that one rank computes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ampcheck.checks import fingerprints
from ampcheck.ops import pieces
from ampcheck.ops.entries import TensorPart, TrialEntry
from ampcheck.record.placements import format_placements, shard_dim
from ampcheck.thresholds import OP_FEW_VALUES, OP_RTOL

_REFUSAL = re.compile(
    r"(not|n't|only) (yet |be )?support|(can ?not|should not|must not) be (shard|split)"
    r"|(should|must) be replicated|sharded by (two|same)|can't be mapped|mapping must be equal"
    r"|can not reshard",
    re.IGNORECASE,
)
_MESSAGE_PREFIX = re.compile(r"^(on one rank too, )?the |pass raised ")
_VALUES_SHOWN = 8


@dataclass(frozen=True)
class TrialFailure:
    kind: str
    """"value", "dtype", "shape", "replicas", "missing", "raised", "refused", "died" or "hung".

    "reference" means that the sample raises on one rank too, and "empty" that it gives nothing.
    """
    where: str
    """"forward" or "backward"; empty if that is not known."""
    message: str
    exception: str = ""
    tensor: str = ""
    """Such as "out" or "x.grad"."""
    values: str = ""
    """A fingerprint of the tensor's parts."""
    bound: float = 0.0
    """How far each of its values may be off."""

    @property
    def fingerprint(self) -> str:
        if self.kind in ("value", "replicas"):
            return f"{self.kind} of {self.tensor}: {self.values}"
        text = (
            self.message
            if self.tensor
            else fingerprints.of_error(_MESSAGE_PREFIX.sub("", self.message))
        )
        # A gradient of the wrong shape is read out of bounds, so its values do not repeat.
        return f"{text}: {self.values}" if self.values and self.where == "forward" else text


def compare(
    entries: Sequence[TrialEntry], reference: TrialEntry, precision: str
) -> tuple[TrialFailure | None, float]:
    """Return the trial's first fault, if any, and its largest error as a share of the bound."""
    raised, usage = raised_in(entries), 0.0
    if raised and raised.where == "forward":
        return raised, usage
    if not any(reference["tensors"].values()):
        return TrialFailure(
            "empty", "forward", "it gives no tensor, so nothing was compared"
        ), usage
    for name, expected in reference["tensors"].items():
        stage = "backward" if name.endswith(".grad") else "forward"
        if raised and stage == "backward":
            break
        views = [entry["tensors"].get(name) for entry in entries]
        if expected is None:
            continue
        if any(view is None for view in views):
            message = f"{name} has no values, and on one rank it has"
            return TrialFailure("missing", stage, message, tensor=name), usage
        ranks = [TensorPart(*view) for view in views if view]
        bound, error = _bound(ranks, TensorPart(*expected).local, precision), 0.0
        if problem := _wrong_declaration(ranks, TensorPart(*expected)):
            kind, message = problem
        else:
            kind, message, error = _compare_values(ranks, TensorPart(*expected).local, bound)
        if kind:
            values = fingerprints.of_values(np.concatenate([np.ravel(r.local) for r in ranks]))
            return TrialFailure(kind, stage, f"{name} {message}", "", name, values, bound), usage
        usage = max(usage, error)
    return raised, usage


def raised_in(entries: Sequence[TrialEntry]) -> TrialFailure | None:
    raised = [entry["raised"] for entry in entries if "raised" in entry]
    if not raised:
        return None
    stage, exception, message = raised[0]
    is_refusal = len(raised) == len(entries) and _REFUSAL.search(message)
    text = f"the {stage} pass raised {exception}: {' '.join(message.split())}"
    return TrialFailure("refused" if is_refusal else "raised", stage, text, exception)


def _wrong_declaration(ranks: Sequence[TensorPart], expected: TensorPart) -> tuple[str, str] | None:
    for rank, seen in enumerate(ranks):
        if seen.dtype != expected.dtype:
            return "dtype", f"is {seen.dtype}, and on one rank {expected.dtype}"
        if seen.shape != expected.shape:
            return "shape", f"has the shape {seen.shape}, and on one rank {expected.shape}"
        if seen.placements != ranks[0].placements:
            return (
                "shape",
                f"is placed {ranks[0].placements} on rank 0, {seen.placements} on {rank}",
            )
        has_dims = all(
            dim is None or dim < len(seen.shape) for dim in map(shard_dim, seen.placements)
        )
        if not has_dims or seen.local.shape != pieces.local_shape(
            seen.shape, seen.placements, rank
        ):
            return "shape", (
                f"declares the shape {seen.shape} and {format_placements(seen.placements)}, "
                f"but rank {rank} holds {list(seen.local.shape)}"
            )
    return None


def _bound(ranks: Sequence[TensorPart], expected: Any, precision: str) -> float:
    if "float" not in ranks[0].dtype:
        return 0.0
    is_summed = "Psum" in ranks[0].placements or "Pavg" in ranks[0].placements
    terms = map(np.ravel, [expected, *(seen.local for seen in ranks if is_summed)])
    largest = max(np.abs(term[np.isfinite(term)].astype(float)).max(initial=0) for term in terms)
    return float(OP_RTOL[precision[:4]] * max(largest, expected.size <= OP_FEW_VALUES))


def _compare_values(
    ranks: Sequence[TensorPart], expected: Any, bound: float
) -> tuple[str, str, float]:
    """Return the kind of fault or "", its description, and the error as a share of the bound."""
    placements, expected = ranks[0].placements, expected.astype(float)
    parts = [seen.local.astype(float) for seen in ranks]
    with np.errstate(all="ignore"):
        whole, *replicas = pieces.joined(parts, placements)
        if ranks[0].dtype == "bool":  # a sum of bools is their `or`
            whole, *replicas = (np.minimum(part, 1) for part in (whole, *replicas))
        error = 0.0
        for kind, got, other, words in (
            ("value", whole, expected, "and on one rank"),
            *(("replicas", whole, replica, "but on another replica") for replica in replicas),
        ):
            is_same = (got == other) | (np.isnan(got) & np.isnan(other))
            if is_same.all():
                continue
            gaps = np.where(is_same, 0, np.nan_to_num(np.abs(got - other), nan=np.inf))
            error = max(error, float(np.float64(gaps.max()) / bound))
            if error > 1:
                start = int(gaps.argmax()) // _VALUES_SHOWN * _VALUES_SHOWN
                shown = [_shown(values, start) for values in (got, other)]
                return (
                    kind,
                    f"({format_placements(placements)}) is {shown[0]}, {words} {shown[1]}",
                    error,
                )
    return "", "", error


def _shown(values: Any, start: int) -> str:
    numbers = [f"{value:.4g}" for value in np.ravel(values)[start : start + _VALUES_SHOWN]]
    more = ["..."] * bool(start + _VALUES_SHOWN < np.size(values))
    return f"[{', '.join(['...'] * bool(start) + numbers + more)}]"
