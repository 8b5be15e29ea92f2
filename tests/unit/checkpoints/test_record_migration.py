"""A rank's record in a checkpoint of version 1 is read as one of today's."""

import numpy as np
import pytest

from ampcheck import codec
from ampcheck.record.probes import Resume
from ampcheck.record.trace import Trace
from ampcheck.train.checkpoint_record import read_record


def earliest_record(value, **saved):
    """It has no axis names, no rates and no buffers, and a partial placement is called "sum"."""
    layout = {"dtype": "fp32", "mesh": [[0], [1]], "placements": ["sum", "R"]}
    segment = {**layout, "steps": [0], "values": np.float32([[value]])}
    probes = {"checkpoint": [{"step": 1, "saved": {"a": 1}, "loaded": {"a": 1}}]}
    return codec.encode(
        {
            "setup": {"parameters": {}, "learning_rate": 0.103},
            "rank": {"stepped": [True, True], "probes": probes},
            "tensors": {"raw": {"w": [segment]}},
            "saved": {"loss scale": 1.0, **saved},
        }
    )


def test_layouts_rates_probes_and_buffers_are_brought_up_to_date():
    records = [read_record(earliest_record(value), lambda: {"buffer": {}}) for value in (1, 2)]
    trace = Trace.from_records(records)
    raw = trace.role("raw")["w"]
    assert (raw.values.tolist(), raw.layouts[0].over("dp")) == ([[3]], "Psum")
    assert trace.ranks[0].rates == {0: [0.103], 1: [pytest.approx(0.1)]}
    assert trace.ranks[0].probes.checkpoint == [Resume(1, {"a": 1}, {"a": 1})]
    assert "buffer" in records[0].tensors


@pytest.mark.parametrize(("count", "is_kept"), [(None, False), (0, True)])
def test_only_an_enabled_scaler_is_compared_after_loading(count, is_kept):
    saved = read_record(earliest_record(1, **{"scaler's incr_count": count}), dict).saved
    assert ("scaler's incr_count" in saved) == is_kept


def test_a_current_record_is_not_migrated_again():
    data = codec.encode(read_record(earliest_record(1), dict))
    assert codec.encode(read_record(data, lambda: {"buffer": {}})) == data
