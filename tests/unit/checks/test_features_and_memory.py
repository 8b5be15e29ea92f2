from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from ampcheck.cases.features import FEATURES
from ampcheck.cases.support import checked_case
from ampcheck.checks import features, memory
from ampcheck.checks.evidence import Evidence
from ampcheck.record.layout import Layout
from ampcheck.record.probes import MemoryBytes, Probes
from ampcheck.running.runner import Runner
from ampcheck.settings import Settings

WHOLE = Layout.of("fp32", [0, 1], ["dp"], ["R"])
HELD = MemoryBytes(before=10_000, peak=30_000, after=20_000)


def trace(**probes):
    """Two ranks, and one tensor of 1,000 bytes in each role."""
    series = SimpleNamespace(steps=[0], layouts=[WHOLE], values=np.zeros((1, 250)))
    return SimpleNamespace(
        ranks=[SimpleNamespace(probes=Probes(**probes))] * 2,
        role=lambda _: {"weight": series},
        setup=SimpleNamespace(parameters={}),
        missing={},
    )


def codes(check, name, ours, **twins):
    return [
        finding.code for finding in check(Evidence(checked_case(name), None, {}, ours, twins=twins))
    ]


def test_a_feature_without_all_its_marks_was_ignored():
    name = "llama-bf16-O2-llmlists-fusedffn"
    marks = ["embedding in half", "sum in fp32", "swiglu"]
    assert codes(features.check, name, trace(marks=marks)) == []
    assert codes(features.check, name, trace(marks=marks[1:])) == ["features/ignored"]
    assert codes(features.check, name, trace()) == ["features/ignored"] * 2


@pytest.mark.parametrize(
    ("stage", "moment", "needless"), [(1, "before", 1500), (2, "after", 500), (3, "before", 500)]
)
def test_a_stage_must_free_half_of_what_it_shards_away(stage, moment, needless):
    def found(saved):
        ours = trace(memory=replace(HELD, **{moment: getattr(HELD, moment) - saved}))
        name = f"mlp-dp2-zero{stage}-memory"
        return codes(memory.check_sharding, name, ours, stage=trace(memory=HELD))

    assert found(needless) == []
    assert found(needless // 3) == found(-needless) == ["memory/sharding"]


def test_recompute_must_lower_the_peak():
    def found(peak, after=HELD.after):
        ours, twin = trace(memory=replace(HELD, peak=peak, after=after)), trace(memory=HELD)
        return codes(memory.check_recompute, "mlp-dp2-zero1-recompute-memory", ours, recompute=twin)

    assert found(20_000) == found(26_000) == []  # 10,000 of these bytes outlast the passes
    assert found(29_000) == ["memory/recompute"]
    assert found(29_000, after=29_000) == ["memory/recompute"]  # activations that are never freed


def test_unmeasured_memory_is_inconclusive():
    name, measured = "mlp-dp2-zero1-memory", trace(memory=HELD)
    assert codes(memory.check_sharding, name, trace(), stage=measured) == ["run/no-evidence"]
    assert codes(memory.check_sharding, name, measured, stage=trace()) == ["run/no-evidence"]


def test_a_case_for_gpus_only_is_skipped_on_cpu_ranks_even_in_a_strict_run(tmp_path):
    runs = SimpleNamespace(launcher=SimpleNamespace(device="cpu"))
    verdict = Runner(runs, Settings(strict=True), tmp_path).judge(checked_case("mlp-dp2-cinn"))
    assert (verdict.verdict, verdict.notes) == ("skip", [FEATURES["cinn"].gpu_only])
