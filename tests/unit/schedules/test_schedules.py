"""Real pipelines: one whole run with a tied weight, and first steps for the rest."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest

from ampcheck.cases.case import parse_case
from ampcheck.cases.model_refs import MODELS
from ampcheck.cases.recipe import Recipe, RunSpec
from ampcheck.checks.review import review
from ampcheck.checks.verdict import Verdict
from ampcheck.errors import AmpcheckError
from ampcheck.record.copies import copy_role
from ampcheck.running.case_references import CaseReferences
from ampcheck.running.references import add_requested_samples
from ampcheck.running.runs import Runs
from ampcheck.tolerances import load_tolerances

ORIGINAL, COPY = "embed.weight", "head.weight"


def spec_of(name, **fields):
    case = parse_case(name)
    return replace(RunSpec(case, Recipe.of(case), MODELS[case.model].source), **fields)


def findings(evidence):
    verdict = Verdict(evidence.case.name, "pass")
    review(evidence, verdict)
    return verdict.findings


@pytest.fixture(scope="module")
def runs(launcher, tmp_path_factory):
    return Runs(launcher, tmp_path_factory.mktemp("schedules") / "scratch")


@pytest.fixture(scope="module")
def healthy(runs):
    spec = spec_of("gpt-pp2-bf16-O2-1f1b-excluded")
    references = CaseReferences(
        runs, runs.scratch.parent / "logs", spec, load_tolerances().bounds("bf16", "O2", "gpt")
    )
    return add_requested_samples(references.first_evidence(), references)


@pytest.fixture
def tied(healthy):
    return copy.deepcopy(healthy)


def test_a_tied_weight_trains_as_one_parameter(healthy):
    assert [str(finding) for finding in findings(healthy)] == []
    assert set(healthy.trace.setup.parameters) == set(healthy.baseline.setup.parameters)


def test_each_stage_has_its_own_copy_in_one_dtype(healthy):
    original = healthy.trace.role("weight")[ORIGINAL]
    copied = healthy.trace.role(copy_role("weight"))[COPY]
    assert (original.ranks, copied.ranks) == ((0,), (1,))
    assert original.steps == copied.steps == list(range(21))
    assert {layout.dtype for layout in original.layouts + copied.layouts} == {"bf16"}


@pytest.mark.parametrize(
    ("role", "blamed_step"),
    [("weight", 6), ("master", 6), ("moment1", 6), ("moment2", 6), ("gradient", 7)],
)
def test_copies_that_differ_in_the_last_bit_fail(tied, role, blamed_step):
    series = tied.trace.role(copy_role(role))[COPY]
    values = series.values[series.steps.index(7)]
    values[3, 5] = np.nextafter(np.float32(values[3, 5]), np.float32(np.inf))
    [finding] = findings(tied)
    assert (finding.code, finding.step) == (f"tied/{role}", blamed_step)
    assert (finding.parameter, finding.ranks) == (ORIGINAL, (0, 1))
    assert COPY in finding.message


def test_a_copy_that_misses_a_step_fails(tied):
    gradients = tied.trace.role(copy_role("gradient"))
    gradients[COPY] = gradients[COPY].at([step for step in range(20) if step != 4])
    assert [(finding.code, finding.step) for finding in findings(tied)] == [("tied/gradient", 4)]


def test_a_copy_without_a_master_weight_fails(tied):
    del tied.trace.role(copy_role("master"))[COPY]
    assert [finding.code for finding in findings(tied)] == ["tied/master"]


def test_a_copy_in_another_dtype_fails(tied):
    series = tied.trace.role(copy_role("weight"))[COPY]
    series.layouts = [replace(layout, dtype="fp32") for layout in series.layouts]
    [finding] = findings(tied)
    assert "are bf16 and fp32" in finding.message


def test_a_copy_whose_own_replicas_differ_fails(tied):
    tied.trace.role(copy_role("gradient"))[COPY].disagreements.append((9, (1,)))
    assert [(finding.code, finding.step) for finding in findings(tied)] == [("tied/gradient", 9)]


@pytest.fixture(scope="module")
def interleaved_step(runs):
    spec = spec_of("mlp-pp2-fp16-O2-mastergrad-vpp-nopromote-underflow", watch_step=0)
    return runs.fresh(spec, runs.scratch.parent / "logs")


def test_vpp_assigns_the_blocks_to_stages_in_turn(interleaved_step):
    ran = [
        {name for name in rank.probes.layer_order if "." not in name}
        for rank in interleaved_step.ranks
    ]
    assert ran == [{"embed", "block0", "block2"}, {"block1", "block3", "head"}]


def test_the_pass_that_infers_shapes_is_not_recorded(interleaved_step):
    outputs = interleaved_step.role("output")["head"]
    assert outputs.steps == [0, 1, 2, 3]
    assert all(np.any(micro_batch) for micro_batch in outputs.values)  # that pass gives zeros


def test_a_scale_beyond_fp16_leaves_the_loss_finite(interleaved_step):
    assert interleaved_step.ranks[1].scales[0] > 65504
    assert math.isfinite(interleaved_step.losses[0])
    assert interleaved_step.overflow_steps == []


def test_a_model_that_cannot_be_cut_is_refused_with_the_fix(runs, tmp_path):
    file = tmp_path / "nested_blocks.py"
    file.write_text(
        "from dataclasses import replace\n"
        "from paddle import nn\n"
        "from ampcheck import Plan\n"
        "from ampcheck.models import mlp\n"
        "build = lambda options: nn.Sequential(('body', mlp.build(options)))\n"
        "model = replace(mlp.model, build=build, plan=Plan(blocks='body.block*'))\n"
    )
    spec = spec_of("mlp-pp2-fp32-fthenb", source=f"{file}:model")
    with pytest.raises(AmpcheckError, match=r"must return an nn\.Sequential whose children"):
        runs.fresh(spec, runs.scratch.parent / "logs")
