"""Checks in NumPy that a trial's tensors, once joined, equal those that one rank computes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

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
        text = self.message
        if not self.tensor:
            text = fingerprints.of_error(_MESSAGE_PREFIX.sub("", text))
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
        message = "it gives no tensor, so nothing was compared"
        return TrialFailure("empty", "forward", message), usage
    for name, expected in reference["tensors"].items():
        stage = "backward" if name.endswith(".grad") else "forward"
        if raised and stage == "backward":
            break
        if expected is None:
            continue
        parts = [part for entry in entries if (part := entry["tensors"].get(name))]
        if len(parts) < len(entries):
            message = f"{name} has no values, and on one rank it has"
            return TrialFailure("missing", stage, message, tensor=name), usage
        bound, error = _bound(parts, expected.local, precision), 0.0
        if problem := _wrong_declaration(parts, expected):
            kind, message = problem
        else:
            kind, message, error = _compare_values(parts, expected.local, bound)
        if kind:
            values = fingerprints.of_values(np.concatenate([np.ravel(p.local) for p in parts]))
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


def _wrong_declaration(parts: Sequence[TensorPart], expected: TensorPart) -> tuple[str, str] | None:
    """Return the kind and description of a wrong dtype, shape or placement, if there is one."""
    for rank, (dtype, shape, placements, local) in enumerate(parts):
        if dtype != expected.dtype:
            return "dtype", f"is {dtype}, and on one rank {expected.dtype}"
        if shape != expected.shape:
            return "shape", f"has the shape {shape}, and on one rank {expected.shape}"
        if placements != parts[0].placements:
            return "shape", f"is placed {parts[0].placements} on rank 0, {placements} on {rank}"
        has_dims = all(dim is None or dim < len(shape) for dim in map(shard_dim, placements))
        if not has_dims or local.shape != pieces.local_shape(shape, placements, rank):
            return "shape", (
                f"declares the shape {shape} and {format_placements(placements)}, "
                f"but rank {rank} holds {list(local.shape)}"
            )
    return None


def _bound(parts: Sequence[TensorPart], expected: NDArray[np.number], precision: str) -> float:
    if "float" not in parts[0].dtype:
        return 0.0
    is_summed = "Psum" in parts[0].placements or "Pavg" in parts[0].placements
    terms = map(np.ravel, [expected, *(part.local for part in parts if is_summed)])
    largest = max(np.abs(term[np.isfinite(term)].astype(float)).max(initial=0) for term in terms)
    return float(OP_RTOL[precision[:4]] * max(largest, expected.size <= OP_FEW_VALUES))


@np.errstate(all="ignore")
def _compare_values(
    parts: Sequence[TensorPart], expected: NDArray[np.number], bound: float
) -> tuple[str, str, float]:
    """Return the kind of fault or "", its description, and the error as a share of the bound."""
    placements, error = parts[0].placements, 0.0
    whole, *replicas = pieces.joined([part.local.astype(float) for part in parts], placements)
    if parts[0].dtype == "bool":  # a sum of bools is their `or`
        whole, *replicas = (np.minimum(copy, 1) for copy in (whole, *replicas))
    for kind, other, words in (
        ("value", expected.astype(float), "and on one rank"),
        *(("replicas", replica, "but on another replica") for replica in replicas),
    ):
        is_same = (whole == other) | (np.isnan(whole) & np.isnan(other))
        if is_same.all():
            continue
        gaps = np.where(is_same, 0, np.nan_to_num(np.abs(whole - other), nan=np.inf))
        error = max(error, float(np.float64(gaps.max()) / bound))
        if error > 1:
            start = int(gaps.argmax()) // _VALUES_SHOWN * _VALUES_SHOWN
            got, wanted = _shown(whole, start), _shown(other, start)
            return kind, f"({format_placements(placements)}) is {got}, {words} {wanted}", error
    return "", "", error


def _shown(values: NDArray[np.float64], start: int) -> str:
    numbers = [f"{value:.4g}" for value in np.ravel(values)[start : start + _VALUES_SHOWN]]
    before = "..., " if start else ""
    after = ", ..." if start + _VALUES_SHOWN < np.size(values) else ""
    return f"[{before}{', '.join(numbers)}{after}]"
