"""Each op gives on distributed tensors what it gives on one rank, in every precision.

The ops and their samples are in src/ampcheck/ops/table.toml, and docs/ops.md says how to add one.
"""

import pytest

from ampcheck.launch import Job
from ampcheck.ops import table

pytestmark = pytest.mark.amp


@pytest.fixture(scope="session")
def sweep(request, amp_runner):
    """It knows every op that this session will ask for, so that many can share a launch."""
    from ampcheck.batch_runner.runner import BatchRunner
    from ampcheck.ops.sweep import Sweep  # it loads NumPy, which would slow collection

    tests = [item for item in request.session.items if "sweep" in getattr(item, "fixturenames", ())]
    runner = BatchRunner(amp_runner.runs.launcher, amp_runner.runs.scratch, amp_runner.patches)
    ops = [item.callspec.params["op"] for item in tests]
    return Sweep(runner, amp_runner.settings, amp_runner.log_root, ops)


@pytest.mark.parametrize("op", table.OPS, ids="op-{}".format)
def test_an_op_gives_what_it_gives_on_one_rank(sweep, amp_record, op):
    amp_record(sweep.judge(op))


def test_the_table_reaches_every_spmd_rule_and_amp_list_entry(amp_runner):
    (found,) = amp_runner.runs.launcher.run(Job("ampcheck.ops.reach:measure", None, 1, None))
    lacking = [op for op in found["lacking"] if op not in table.OUT_OF_REACH]
    assert len(found["rules"]) > 100
    assert not lacking, f"ampcheck/ops/table.toml has no sample for {', '.join(lacking)}"
