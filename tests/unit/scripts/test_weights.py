"""What a script's weights show, on made-up records of two ranks."""

import numpy as np
import pytest

from ampcheck.record.layout import Layout
from ampcheck.scripts import weights
from ampcheck.scripts.observed import trainings_in

MOVING = np.arange(16, dtype=np.float32).reshape(4, 4)
"""A vector before each of three steps, and after the last."""


def segment(values, placement="R", steps=range(4)):
    layout = Layout.of("fp32", [0, 1], ["dp"], [placement])
    return {"layout": layout, "steps": list(steps), "values": values}


def record(stage=0, steps=3, **roles):
    notes = {"run": {"zero": stage}, "steps": [{"line": "train.py:9"}] * steps}
    return {
        "setup": {"parameters": {}, "state_roles": ["moment1"]},
        "rank": {"stepped": [True] * steps, "overflowed": [False] * steps},
        "notes": notes,
        "tensors": {role: {"w": segments} for role, segments in roles.items()},
    }


def codes(check, **fields):
    (observed,) = trainings_in([[record(**fields)], [record(**fields)]]).values()
    return [finding.code for finding in check(observed)]


@pytest.mark.parametrize(
    ("values", "found"),
    [
        (MOVING, []),
        (np.ones_like(MOVING), ["updates/weight"]),
        (np.where(MOVING > 10, np.inf, MOVING), ["scaling/not-finite"]),
    ],
)
def test_a_static_graph_s_weights_must_move_and_stay_finite(values, found):
    assert codes(weights.check_static, weight=[segment(values)]) == found


def test_an_update_may_split_a_weight_only_as_the_script_split_its_state():
    weight = [segment(MOVING[:1], steps=[0]), segment(MOVING[1:, :2], "S0", [1, 2, 3])]
    assert codes(weights.check_placements, weight=weight) == ["placements/weight"]
    by_hand = [segment(MOVING[:, :2], "S0")]
    assert codes(weights.check_placements, weight=weight, moment1=by_hand) == []


@pytest.mark.parametrize(("placement", "found"), [("R", ["placements/moment1"]), ("S0", [])])
def test_a_sharding_stage_must_shard_the_state(placement, found):
    state = {"weight": [segment(MOVING)], "moment1": [segment(MOVING, placement)]}
    assert codes(weights.check_placements, stage=1, **state) == found


def test_ranks_that_took_different_steps_cannot_be_joined():
    assert trainings_in([[record()], [record(steps=2)]]) is None
