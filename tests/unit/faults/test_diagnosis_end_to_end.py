"""Faults whose place is known, put into real ranks: the diagnosis must name that place."""

from dataclasses import replace

from ampcheck.cases.case import parse_case


def diagnosis(runner, case, patch):
    verdict = replace(runner, patches=(patch,)).judge(parse_case(case))
    assert verdict.verdict == "fail", verdict.findings
    return "\n".join(verdict.notes)


def test_a_wrong_forward_pass_in_half_is_the_precisions(runner, own):
    notes = diagnosis(runner, "mlp-bf16-O2", own("forward-in-half"))
    assert "The precision is at fault" in notes
    assert "At step 0 the forward pass first diverges at block0.activation:" in notes


def test_a_wrong_backward_pass_on_a_mesh_is_the_layouts(runner, own):
    notes = diagnosis(runner, "mlp-dp2-fp32", own("backward-on-a-mesh"))
    assert "The layout is at fault" in notes
    assert "At step 0 the backward pass first diverges at block1.up:" in notes


def test_a_reduction_in_half_needs_the_pair(runner):
    case = "mlp-dp2-zero2-bf16-O2-mastergrad"
    assert "Only the combination is at fault" in diagnosis(
        runner, case, "master-gradient-reduced-in-half"
    )


def test_every_part_of_the_diagnosis_runs_under_a_pipeline_schedule(runner, own):
    notes = diagnosis(runner, "mlp-pp2-fp32-1f1b", own("backward-on-a-mesh"))
    assert "The layout is at fault" in notes
    assert "could not" not in notes
