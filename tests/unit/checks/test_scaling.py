import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from ampcheck.cases.description import ScriptRun
from ampcheck.cases.recipe import BACK_OFF_AFTER, BACK_OFF_BY, GROW_AFTER, GROW_BY
from ampcheck.checks.evidence import Evidence
from ampcheck.checks.scaling import check, scale_schedule
from ampcheck.record.hyperparameters import ScalerSettings
from ampcheck.record.trace import RankTrace, Setup, Trace


def test_the_healthy_run_overflows_and_moves_its_scale_both_ways(scaled):
    assert tuple(scaled.trace.overflow_steps) == scaled.evidence.recipe.planted_overflows
    moves = {new / old for old, new in pairwise(scaled.ranks[0].scales)}
    assert moves == {BACK_OFF_BY, 1, GROW_BY}


def test_the_schedule_counts_only_unbroken_streaks():
    good, bad = [False] * GROW_AFTER, [True] * BACK_OFF_AFTER
    scaler = ScalerSettings(8, True, GROW_AFTER, GROW_BY, BACK_OFF_AFTER, BACK_OFF_BY)
    assert scale_schedule(scaler, [*good, False])[-2:] == [8, 8 * GROW_BY]
    assert scale_schedule(scaler, [*bad, False])[-2:] == [8, 8 * BACK_OFF_BY]
    assert set(scale_schedule(scaler, [*good[1:], *bad[1:]] * 3)) == {8}
    assert set(scale_schedule(replace(scaler, is_dynamic=False), [*bad, *good, False])) == {8}


def test_reports_one_rank_that_steps_through_an_overflow(scaled):
    step = scaled.trace.overflow_steps[1]
    scaled.ranks[1].stepped[step] = True
    finding = scaled.finding("scaling/not-skipped")
    assert (finding.step, finding.ranks) == (step, (1,))


def test_reports_a_rank_that_skips_without_cause(each):
    each.ranks[0].stepped[2] = False
    finding = each.finding("scaling/not-applied")
    assert (finding.step, finding.ranks) == (2, (0,))


def test_a_sum_that_may_have_overflowed_excuses_a_skip_only_on_every_rank(scaled):
    scaled.ranks[0].near_overflow.append(19)
    scaled.ranks[0].stepped[19] = False
    assert "scaling/not-applied" in scaled.codes()
    scaled.ranks[1].stepped[19] = False
    assert "scaling/not-applied" not in scaled.codes()


def test_reports_a_scale_that_never_moves(scaled):
    healthy = scaled.ranks[0].scales
    first_change = next(step for step, scale in enumerate(healthy) if scale != healthy[0])
    for rank in scaled.ranks:
        rank.scales = [healthy[0]] * 20
    assert scaled.finding("scaling/schedule").step == first_change


def test_reports_a_scaler_that_is_silently_off(recomputed):
    recomputed.ranks[0].scales = [1.0] * 20
    assert recomputed.finding("scaling/schedule").step == 0


def test_a_run_that_mostly_overflows_is_inconclusive(scaled):
    for rank in scaled.ranks:
        rank.overflowed[5:], rank.stepped[5:] = [True] * 15, [False] * 15
    assert scaled.finding("scaling/too-few-steps").inconclusive


def test_reports_an_overflow_without_a_scaler(split):
    split.ranks[1].overflowed[6] = True
    assert split.finding("scaling/not-finite").step == 6


def test_reports_a_planted_overflow_that_never_arrived(scaled):
    recipe = scaled.evidence.recipe
    scaled.swap(recipe=replace(recipe, planted_overflows=(2, *recipe.planted_overflows)))
    assert scaled.finding("scaling/no-overflow").step == 2


def test_reports_an_underflow_case_whose_gradients_are_large(scaled):
    scaled.claim(features=scaled.evidence.case.features | {"underflow"})
    assert scaled.codes() == ["scaling/no-underflow"]


def test_reports_a_scaler_that_lost_a_setting(scaled):
    scaled.trace.setup.scaler = replace(scaled.trace.setup.scaler, back_off_by=0.5)
    assert scaled.finding("scaling/schedule").facts["setting"] == "back_off_by"


def recovery(pattern, scale=1024.0, norms=None, is_dynamic=True):
    """The findings on a made-up run. In `pattern`, "x" is a step that overflowed."""
    overflowed = [mark == "x" for mark in pattern]
    scaler = ScalerSettings(scale, is_dynamic, 2, 2.0, 1, 0.5)
    rank = RankTrace(
        scales=scale_schedule(scaler, overflowed),
        overflowed=overflowed,
        stepped=[not skips for skips in overflowed],
    )
    replay = None
    if norms:
        layout = {"dtype": "fp32", "ranks": [0]}
        steps = list(range(len(norms)))
        raw = {
            "layout": layout,
            "steps": steps,
            "values": np.array(norms)[:, None],
        }
        record = {"setup": {"parameters": {}}, "rank": {}, "tensors": {"raw": {"w": [raw]}}}
        replay = Trace.from_records([record])
    evidence = Evidence(
        ScriptRun(), None, {}, Trace(Setup({}, scaler=scaler), [rank], {}), replay=replay
    )
    return [(found.kind, found.step, found.inconclusive) for found in check(evidence)]


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("..x" * 30, {}),
        ("..x" * 10, {"norms": [1.0, 0.5, 2.0] * 10}),
        ("x" * 14 + "." * 16, {"scale": 2.0**30, "norms": [1.0] * 30}),
        ("." * 20 + "x" * 12 + "." * 8, {"norms": [1.0] * 20 + [4096.0] * 20}),
        ("." * 9 + "x", {"norms": [1.0] * 9 + [math.inf]}),
        (".x.......x..", {"is_dynamic": False, "scale": 1.0, "norms": [1.0] * 12}),
    ],
)
def test_overflows_that_a_lower_scale_cures_are_healthy(pattern, options):
    assert recovery(pattern, **options) == []


@pytest.mark.parametrize(
    ("pattern", "options", "step"),
    [
        ("." * 13 + "x" * 7, {"norms": [1.0] * 20}, 13),
        ("." * 100 + "x" * 20 + "." * 80, {"norms": [1.0] * 50}, 100),
        ("." * 15 + "x" * 5, {"norms": [1.0] * 15 + [math.nan] * 5}, 15),
        ("." * 10 + "x" * 10, {"is_dynamic": False}, 10),
        ("x" * 20, {"scale": 65536.0, "norms": [1.0] * 20}, 0),
        ("x" * 20, {"is_dynamic": False}, 0),
        (".x" * 10, {"norms": [1.0] * 20}, 9),
    ],
)
def test_overflows_that_no_scale_cures_fail_where_they_begin(pattern, options, step):
    assert recovery(pattern, **options)[0] == ("stuck", step, False)


@pytest.mark.parametrize(
    ("pattern", "scale", "step"), [("x" * 20, 2.0**60, 0), ("." * 17 + "xxx", 1024.0, 17)]
)
def test_a_run_that_ends_before_its_scale_settles_is_inconclusive(pattern, scale, step):
    assert recovery(pattern, scale) == [("too-few-steps", step, True)]


def test_reports_gradients_that_unscaling_turns_into_zero(recomputed):
    recomputed.claim(level="O2")
    assert "reduction/underflow" not in recomputed.codes()
    for received in recomputed.trace.role("gradient").values():
        received.values[:] = received.values.astype("float16")
    assert "master_grad=True" in recomputed.finding("reduction/underflow").message
