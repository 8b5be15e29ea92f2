"""The record of the steps so far that each rank keeps in a checkpoint, and its migration."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ampcheck import codec
from ampcheck.cases.recipe import LR_DECAY
from ampcheck.record.layout import Layout
from ampcheck.record.probes import ScalarState
from ampcheck.record.trace import RankRecord, Tensors
from ampcheck.train.checkpoint_store import VERSION


@dataclass
class SavedRecord(RankRecord):
    saved: ScalarState
    """The state other than tensors, as it was at the save."""
    version: int


def read_record(data: bytes, initial_buffers: Callable[[], Tensors]) -> SavedRecord:
    """Decode a record of any version. `initial_buffers` supplies those that version 1 may lack."""
    stored = codec.decode(data)
    if "version" not in stored:
        _upgrade_from_version_1(stored)
        stored["version"] = VERSION
        if "buffer" not in stored["tensors"]:
            stored["tensors"] |= initial_buffers()
    return codec.convert(stored, SavedRecord)


def _upgrade_from_version_1(stored: dict[str, Any]) -> None:
    """Rewrite the layouts, and fill in what the earliest records of version 1 lack."""
    for by_name in stored["tensors"].values():
        for segment in (segment for segments in by_name.values() for segment in segments):
            axes = segment.get("axes", ("dp", "mp"))
            words = [f"P{word}" if word.islower() else word for word in segment["placements"]]
            segment["layout"] = Layout.of(segment["dtype"], segment["mesh"], axes, words)

    first_rate, steps = stored["setup"]["learning_rate"], range(len(stored["rank"]["stepped"]))
    rates = {step: [first_rate / (1 + LR_DECAY * step)] for step in steps}
    stored["rank"]["rates"] = rates | stored["rank"].get("rates", {})

    # The fields of a disabled scaler were saved too, and are no longer read after loading.
    saved = stored["saved"]
    if saved.get("scaler's incr_count") is None:
        stored["saved"] = {key: saved[key] for key in saved if not key.startswith("scaler's")}
