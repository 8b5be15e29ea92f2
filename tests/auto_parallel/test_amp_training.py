"""Mixed precision trains correctly under auto-parallel.

Each case trains on its own ranks, beside a live fp32 baseline, and passes every check in
docs/checks.md. `ampcheck list` prints the cases.
"""

import pytest


@pytest.mark.amp(topic="plain")
def test_each_layout_and_precision_matches_fp32(amp_case, amp_check):
    amp_check(amp_case)


@pytest.mark.amp(topic="features")
def test_apis_and_training_options_change_nothing(amp_case, amp_check):
    amp_check(amp_case)


@pytest.mark.amp(topic="static")
def test_a_static_graph_matches_fp32_and_its_dygraph_twin(amp_case, amp_check):
    amp_check(amp_case)


@pytest.mark.amp(topic="schedule")
def test_a_pipeline_schedule_equals_one_big_batch(amp_case, amp_check):
    amp_check(amp_case)


@pytest.mark.amp(topic="resume")
def test_a_resumed_run_equals_the_unbroken_one(amp_case, amp_check):
    amp_check(amp_case)
