"""The record of the steps so far that each rank keeps in a checkpoint, and its migration."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

from ampcheck import codec
from ampcheck.cases.recipe import LR_DECAY
from ampcheck.paddle_types import Array
from ampcheck.record.layout import Layout
from ampcheck.record.probes import ScalarState
from ampcheck.record.series import Segment
from ampcheck.record.trace import RankRecord, RankTrace, Setup, Tensors
from ampcheck.train.checkpoint_store import VERSION


@dataclass
class SavedRecord(RankRecord):
    saved: ScalarState
    """The state other than tensors, as it was at the save."""
    version: int


class _Versioned(Struct):
    version: int = 1


class _SegmentV1(Struct):
    dtype: str
    mesh: Array
    placements: list[str]
    steps: list[int]
    values: Array
    axes: tuple[str, ...] = ("dp", "mp")

    def upgraded(self) -> Segment:
        words = [f"P{word}" if word.islower() else word for word in self.placements]
        return Segment(Layout.of(self.dtype, self.mesh, self.axes, words), self.steps, self.values)


class _RecordV1(Struct):
    setup: Setup
    rank: RankTrace
    tensors: dict[str, dict[str, list[_SegmentV1]]]
    saved: ScalarState


def read_record(data: bytes, initial_buffers: Callable[[], Tensors]) -> SavedRecord:
    """Decode a record of any version. `initial_buffers` supplies those that version 1 may lack."""
    stored = codec.decode(data)
    if codec.convert(stored, _Versioned).version > 1:
        return codec.convert(stored, SavedRecord)
    old = codec.convert(stored, _RecordV1)
    tensors = {
        role: {name: [part.upgraded() for part in parts] for name, parts in by_name.items()}
        for role, by_name in old.tensors.items()
    }
    # The earliest records have no buffers and no rates.
    if "buffer" not in tensors:
        tensors |= initial_buffers()
    for step in range(len(old.rank.stepped)):
        old.rank.rates.setdefault(step, [old.setup.learning_rate / (1 + LR_DECAY * step)])
    # The fields of a disabled scaler were saved too, and are no longer read after loading.
    saved = old.saved
    if saved.get("scaler's incr_count") is None:
        saved = {key: value for key, value in saved.items() if not key.startswith("scaler's")}
    return SavedRecord(old.setup, old.rank, tensors, saved, VERSION)
