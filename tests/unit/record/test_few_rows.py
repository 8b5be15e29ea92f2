"""A tensor too large to keep is still judged where its signal is."""

from pathlib import Path

import numpy as np
import pytest

from ampcheck.cases.description import ScriptRun
from ampcheck.checks import gradients, reduction, replicas, updates
from ampcheck.checks.evidence import Evidence
from ampcheck.checks.verdict import Finding
from ampcheck.launch import Job
from ampcheck.record.sampling import sketch
from ampcheck.record.trace import Trace
from ampcheck.tolerances import load_tolerances

LOOP = Path(__file__).with_name("few_rows_on_ranks.py")


@pytest.fixture(scope="module")
def traces(launcher, tmp_path_factory):
    by_rank = launcher.run(Job(f"{LOOP}:run", {}, 2, tmp_path_factory.mktemp("rows")))
    return {name: Trace.from_records([rank[name] for rank in by_rank]) for name in by_rank[0]}


@pytest.mark.parametrize(
    ("fault", "codes"),
    [
        ("none", []),
        ("gradient", ["gradients/mismatch"]),
        ("reduction", ["gradients/mismatch", "reduction/mismatch"]),
        ("update", ["updates/weight"]),
        ("replica", ["replicas/weight", "updates/weight"]),
    ],
)
def test_a_fault_in_one_used_row_is_found_in_a_large_tensor(traces, fault, codes):
    trace, bounds = traces[fault], load_tolerances().bounds("fp32", None)
    assert not trace.role("raw")["weight"].values.any()
    evidence = Evidence(ScriptRun(), None, bounds, trace, replay=traces["reference"])
    results = [
        r for room in (gradients, reduction, replicas, updates) for r in room.check(evidence)
    ]
    assert [result.code for result in results if isinstance(result, Finding)] == codes


@pytest.mark.parametrize("shape", [(300,), (700,), (5000, 8), (64, 64, 3, 3)])
def test_a_sketch_keeps_the_norm_of_dense_constant_and_sparse_tensors(shape):
    random, single = np.random.default_rng(0), np.zeros(shape)
    single.flat[-1] = 1
    for values in (random.normal(size=shape), np.ones(shape), single):
        sums, _ = sketch(values, shape, [range(size) for size in shape])
        assert 0.7 < np.linalg.norm(sums) / np.linalg.norm(values) < 1.5
