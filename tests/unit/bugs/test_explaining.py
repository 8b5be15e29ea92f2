"""A known bug is an expected failure for its own findings, in its own cases and versions."""

import json

import pytest
from msgspec.structs import replace

from ampcheck import known_bugs
from ampcheck.cases.case import parse_case
from ampcheck.cases.description import RunDescription, ScriptRun
from ampcheck.checks.outcome import conclude
from ampcheck.checks.verdict import Finding, Verdict, identity
from ampcheck.known_bugs import entry
from ampcheck.known_bugs.signs import Sign

AUTO_PARALLEL = "paddle.distributed.auto_parallel.api"
SCALER = "paddle.amp.grad_scaler"
RANDOM = "paddle.distributed.auto_parallel.random"
NO_INDEX = "IndexError: list index out of range"
PIPELINE = "mlp-pp2-fp16-O1-overflow"
ERRORS = {"embed.weight": 0.0, "norm.weight": 0.0}
NOT_SKIPPED = Finding("scaling", "not-skipped", "these ranks stepped", 4)


def found(code, step=0, parameter=None, **facts):
    return Finding(*code.split("/"), "any words", step, parameter, facts=facts)


def crash(error, *modules, kind="raised", **facts):
    stack = " ".join(f"{module}:any_name" for module in ("ampcheck.train", *modules))
    return Finding("run", kind, f"rank 0 raised {error}", facts={"stack": stack, **facts})


def broken(experiment, claim, got):
    return found(f"contracts/{experiment}", broken=json.dumps([[claim, got]]))


def explained(name, *findings, version="3.3.1", patches=(), steps=20, **fields):
    case = parse_case(name)
    has_crashed = any(finding.check == "run" for finding in findings)
    fields |= {"findings": list(findings), "losses": [] if has_crashed else [1.0] * steps}
    verdict = Verdict(verdict="pass", checks_run=["any"], **identity(case), **fields)
    known_bugs.explain(verdict, case, version, patches)
    return conclude(verdict)


def labels(verdict):
    return [finding.known_bug for finding in verdict.findings]


@pytest.fixture(autouse=True)
def _old_numpy(monkeypatch):
    monkeypatch.setattr(entry, "is_installed", lambda _: False)


def test_a_case_also_meets_the_bugs_of_the_layout_that_saves_its_checkpoint():
    name = "mlp-dp2-zero2-fp16-O2-mastergrad-unscale"  # at tp2 the gradients are not in main_grad
    raised = crash("SystemError: Unrecognized egr::EagerVariable type", SCALER)
    outcomes = [explained(f"{name}-{word}", raised).verdict for word in ("resume", "relayout")]
    assert outcomes == ["error", "known-bug"]


def test_the_symptom_and_its_aftermath_are_an_expected_failure():
    verdict = explained(PIPELINE, NOT_SKIPPED, found("loss/mismatch", step=5))
    assert verdict.verdict == "known-bug"
    assert labels(verdict) == ["overflow-stays-on-stage"] * 2
    assert verdict.notes == []


@pytest.mark.parametrize(
    "other",
    [found("updates/weight", step=9), found("loss/mismatch", step=3)],
    ids=["another kind", "before the symptom"],
)
def test_another_finding_still_fails_the_case(other):
    verdict = explained(PIPELINE, NOT_SKIPPED, other)
    assert verdict.verdict == "fail"
    assert labels(verdict) == ["overflow-stays-on-stage", None]


def test_an_aftermath_without_its_symptom_fails():
    verdict = explained(PIPELINE, found("loss/mismatch", step=5))
    assert (verdict.verdict, labels(verdict), verdict.notes) == ("fail", [None], [])


@pytest.mark.parametrize("name", ["mlp-tp2-fp16-O1-overflow", "mlp-pp2-bf16-O1"])
def test_the_same_finding_in_another_case_fails(name):
    assert explained(name, NOT_SKIPPED).verdict == "fail"


def test_a_bug_whose_fix_is_applied_explains_nothing():
    assert explained(PIPELINE, NOT_SKIPPED, patches=["overflow-stays-on-stage"]).verdict == "fail"


@pytest.mark.parametrize(
    ("finding", "outcome"),
    [
        (crash(NO_INDEX, AUTO_PARALLEL, RANDOM), "known-bug"),
        (crash(NO_INDEX, RANDOM, "contextlib"), "known-bug"),
        (crash("KeyError: 0", AUTO_PARALLEL, RANDOM), "error"),
        (crash("IndexError: pop from empty list", AUTO_PARALLEL, RANDOM), "error"),
        (crash(NO_INDEX, RANDOM, AUTO_PARALLEL), "error"),
        (crash(NO_INDEX, f"{RANDOM}_state"), "error"),
        (crash(NO_INDEX), "error"),
        (found("run/raised"), "error"),
    ],
)
def test_a_crash_is_known_by_its_exception_and_its_innermost_module(finding, outcome):
    assert explained("mlp-tp2-fp32-shardlayer-lazy", finding).verdict == outcome


@pytest.mark.parametrize("kind", ["hung", "died", "raised"])
def test_calls_that_do_not_match_are_known_however_the_device_fails(kind):
    def outcome(*modules, error="OSError: NCCL error 5", signal="SIGABRT"):
        finding = crash(error, *modules, kind=kind, signal=signal)
        return explained("moe-tp2-fp16-O1-submesh", finding).verdict

    assert outcome(SCALER, AUTO_PARALLEL) == "known-bug"
    assert outcome(AUTO_PARALLEL) == "error"
    other = outcome(SCALER, AUTO_PARALLEL, error="OSError: disk full", signal="SIGSEGV")
    assert (other == "error") == (kind != "hung")


@pytest.mark.parametrize(
    ("name", "factor", "rest", "outcome"),
    [
        ("mlp-dp2-zero2-fp16-O2-mastergrad", 512, 0, "known-bug"),
        ("mlp-dp2-zero2-fp16-O2-mastergrad", 1024, 0, "fail"),
        ("mlp-dp2-zero2-fp16-O2-mastergrad", 2, 0, "fail"),
        ("mlp-dp2-zero2-fp16-O2-mastergrad", 512, 0.3, "fail"),
        ("mlp-dp2-zero2-fp16-O2-mastergrad-tensorfusion", 1024, 0, "known-bug"),
    ],
)
def test_a_gradient_is_excused_only_by_the_factors_of_the_cases_bugs(name, factor, rest, outcome):
    finding = found("reduction/mismatch", 0, "up.bias", factor=factor, rest=rest)
    verdict = explained(name, finding, loss_scales=[512.0], layer_errors={"up.bias": 0.0})
    assert verdict.verdict == outcome


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        ("UnboundLocalError: local variable 'in_placement' referenced before", "known-bug"),
        ("UnboundLocalError: local variable 'mesh' referenced before", "fail"),
        ("NameError: name 'in_placement' is not defined", "fail"),
    ],
)
def test_a_contract_is_excused_only_for_its_bugs_exception(error, outcome):
    finding = broken("mapped-by-default", "the experiment runs", error)
    assert explained("mlp-dp2-fp16-O2", finding).verdict == outcome


@pytest.mark.parametrize(("scale", "outcome"), [(1.0, "known-bug"), (512.0, "fail")])
def test_a_symptom_needs_its_facts(scale, outcome):
    finding = found("scaling/schedule", found=scale, wanted=1024.0)
    assert explained("mlp-fp16-O1-nested", finding).verdict == outcome


def test_a_gathered_batch_is_reported_by_one_case_and_excuses_no_rounded_sum():
    gathered = broken("linear-gradient", "a Linear with a bias does not gather the batch", "True")
    assert labels(explained("mlp-dp2-fp16-O2", gathered)) == ["linear-gradient-not-partial"]
    rounded = found("dtypes/reduced-in-half", parameter="up.weight")
    verdict = explained("mlp-dp2-bf16-O2-mastergrad", rounded, layer_errors={"up.bias": 0.0})
    assert verdict.verdict == "fail"


@pytest.mark.parametrize(("error", "outcome"), [(4e3, "known-bug"), (4e5, "fail")])
def test_a_rounded_rate_explains_only_so_large_an_error(error, outcome):
    verdict = explained(
        "mlp-fp16-O2-sgd", found("updates/weight", error=error), errors={"update": error}
    )
    assert verdict.verdict == outcome


def test_a_rounded_rate_does_not_explain_a_wrong_schedule():
    wrong = found("updates/weight", 1, setting="learning rate", found=0.1, wanted=0.09)
    assert explained("mlp-fp16-O2-sgd", wrong, errors={"update": 4e3}).verdict == "fail"


def test_the_crash_of_a_new_numpy_is_known_only_with_one(monkeypatch):
    refusal = crash(
        "TypeError: only 0-dimensional arrays can be converted",
        SCALER,
        "paddle.base.dygraph.math_op_patch",
    )
    assert explained("mlp-dp2-fp16-O1-overflow", refusal).verdict == "error"
    monkeypatch.setattr(entry, "is_installed", lambda wanted: wanted == "numpy>=2.4")
    assert labels(explained("mlp-dp2-fp16-O1-overflow", refusal)) == ["scaler-raises-on-new-numpy"]
    assert explained("mlp-dp2-fp16-O1-overflow", steps=3).notes == []


def test_a_bug_that_no_longer_shows_gives_a_note_and_no_failure():
    verdicts = [explained(PIPELINE), explained("llama-pp2-fp16-O2-overflow")]
    assert [verdict.verdict for verdict in verdicts] == ["pass", "pass"]
    [note] = known_bugs.fixed_bug_notes(verdicts)
    assert "overflow-stays-on-stage no longer shows in Paddle 3.3.1" in note


def test_a_harmless_bug_does_not_hide_that_another_is_gone():
    rounded = Finding("dtypes", "reduced-in-half", "", 0, "embed.weight", (0, 1))
    verdict = explained("llama-dp2-zero2-fp16-O2-mastergrad-tied", rounded, layer_errors=ERRORS)
    assert verdict.verdict == "known-bug"
    assert [note.split()[2] for note in verdict.notes] == ["main-grad-not-unscaled"]


def test_there_is_no_note_where_the_bug_had_no_chance_to_show():
    assert explained("mlp-pp2-fp16-O1").notes == []
    assert explained(PIPELINE, patches=["some-fault"]).notes == []
    refusal = crash("ValueError: Input w has different mesh.", "paddle.optimizer.optimizer")
    verdict = explained(f"{PIPELINE}-minimize", refusal)
    assert (labels(verdict), verdict.notes) == (["minimize-rejects-pipelines"], [])


@pytest.mark.parametrize(
    ("version", "in_closed", "in_open"),
    [
        ("3.1.0", False, False),
        ("3.3.1", True, True),
        ("3.3.1.post1", True, True),
        ("3.4.0.dev20260301", False, True),
        ("0.0.0", False, True),
        ("a local build", False, True),
    ],
)
def test_version_ranges(version, in_closed, in_open):
    bug = known_bugs.KNOWN_BUGS[0]
    assert replace(bug, versions=">=3.2,<3.4").is_in(version) == in_closed
    assert replace(bug, versions=">=3.2").is_in(version) == in_open


def test_outside_its_versions_a_bug_neither_explains_nor_is_missed():
    assert explained(PIPELINE, NOT_SKIPPED, version="3.1.0").verdict == "fail"
    assert explained(PIPELINE, version="3.1.0").notes == []


def test_a_hang_is_expected_only_of_the_unfixed_case():
    case = parse_case("moe-tp2-fp16-O1-submesh")
    assert known_bugs.expects_hang(case, "3.3.1")
    assert not known_bugs.expects_hang(case, "3.3.1", known_bugs.fixes_for(case, "3.3.1"))
    assert not known_bugs.expects_hang(parse_case("moe-tp2-bf16-O1-submesh"), "3.3.1")


def test_only_a_bug_with_an_aftermath_or_a_crash_spoils_a_case():
    names = [PIPELINE, "mlp-dp2-fp16-O1-unscale", "mlp-dp2-bf16-O2-mastergrad", "mlp-pp2-fp16-O1"]
    assert [known_bugs.is_spoiled(parse_case(n)) for n in names] == [True, True, False, False]


def has_spoiled(name, *findings, absent=()):
    case = parse_case(name)
    verdict = Verdict(verdict="fail", findings=list(findings), **identity(case))
    return known_bugs.has_spoiled(verdict, case, "3.3.1", absent)


def test_a_run_needs_no_closer_look_only_if_a_bug_explains_all_of_it():
    drift = found("loss/mismatch", step=5)
    assert has_spoiled(PIPELINE, NOT_SKIPPED, drift)
    assert not has_spoiled(PIPELINE)
    assert not has_spoiled(PIPELINE, drift)
    assert not has_spoiled(PIPELINE, NOT_SKIPPED, found("loss/mismatch", step=3))
    assert not has_spoiled(PIPELINE, NOT_SKIPPED, drift, absent=["overflow-stays-on-stage"])


def test_a_symptom_that_noise_can_give_is_believed_only_where_it_is_due():
    case, noisy = parse_case(PIPELINE), Sign("a-bug", findings=("gradients/mismatch",))
    assert noisy.is_beyond_noise(case)
    assert not replace(noisy, certain=False).is_beyond_noise(case)
    assert replace(noisy, certain=False, findings=("scaling/schedule",)).is_beyond_noise(case)


@pytest.mark.parametrize(
    ("model", "can_show", "must_show"),
    [("qwen", True, True), ("llama", False, False), ("script", True, False)],
)
def test_a_model_whose_traits_are_unknown_can_show_a_sign_but_need_not(model, can_show, must_show):
    sign = Sign("a-bug", "split_embedding and tp > 1", findings=("dtypes/raw",))
    run = RunDescription(model, tp=2)
    assert (sign.hits(run), sign.is_due(run)) == (can_show, must_show)
    assert not sign.hits(RunDescription(model))


@pytest.mark.parametrize(
    ("parameter", "bug"),
    [("wte.w", None), ("ln.w", "split-input-reduces-in-half"), ("head.w", None)],
)
def test_a_script_meets_a_bug_whatever_its_parameters_are_called(parameter, bug):
    run = ScriptRun(dp=2, tp=2, dtype="bf16", level="O2", mastergrad=True)
    verdict = Verdict("script", "fail", findings=[found("dtypes/reduced-in-half", 0, parameter)])
    verdict.layer_errors = dict.fromkeys(["wte.w", "ln.w", "head.w"], 0.0)
    known_bugs.explain(verdict, run, "3.3.1")
    assert labels(verdict) == [bug]


def test_a_contract_in_a_setup_that_was_not_recorded_may_have_another_wrong_value():
    claim = "a deep copy of a split parameter has all of it"
    other_value = broken("copied-shards", claim, "8 values ~ 1 2 3")
    assert explained("mlp-dp2-fp16-O2", other_value).verdict == "fail"
    assert explained("mlp-dp4-bf16-O1", other_value).verdict == "known-bug"
    other_claim = broken("copied-shards", "another claim", "8 values ~ 1 2 3")
    assert explained("mlp-dp4-bf16-O1", other_claim).verdict == "fail"


def test_a_contract_that_holds_reports_that_its_bug_no_longer_shows():
    verdict = Verdict("contract", "pass", checks_run=["contracts/layer-astype"])
    known_bugs.explain(verdict, parse_case("mlp-dp2-fp16-O2"), "3.3.1")
    assert [note.split()[2] for note in verdict.notes] == ["astype-casts-nothing"]


@pytest.mark.parametrize(("traits", "can_show"), [(None, True), ({"rnn"}, True), (set(), False)])
def test_a_bug_needs_its_trait_once_a_user_s_model_is_observed(traits, can_show):
    run = RunDescription(
        "mine", dp=2, observed_traits=None if traits is None else frozenset(traits)
    )
    (sign,) = known_bugs.BUGS_BY_ID["rnn-crashes-on-a-mesh"].signs
    assert (sign.hits(run), sign.is_due(run)) == (can_show, False)


@pytest.mark.parametrize(
    ("words", "code", "parameter", "factor", "outcome"),
    [
        ("tied-clip", "clipping", "embed.weight", 1.406, "known-bug"),
        ("tied-clip", "clipping", "norm.weight", 0.7, "known-bug"),
        ("tied-clip", "clipping", "norm.weight", 2.008, "fail"),
        ("tied", "reduction", "embed.weight", 2, "known-bug"),
        ("tied", "reduction", "norm.weight", 2, "fail"),
        ("fusedrms", "reduction", "norm.weight", 2, "known-bug"),
        ("fusedrms", "reduction", "embed.weight", 2, "fail"),
    ],
)
def test_fusion_excuses_a_larger_gradient_only_if_it_is_whole(
    words, code, parameter, factor, outcome
):
    name = f"llama-dp2-zero1-bf16-O2-mastergrad-tensorfusion-{words}"
    finding = found(f"{code}/mismatch", 0, parameter, factor=factor, rest=0)
    assert explained(name, finding, layer_errors=ERRORS).verdict == outcome


@pytest.mark.parametrize(
    ("parameter", "rest", "outcome"),
    [("norm.weight", 0.9, "known-bug"), ("norm.weight", 0, "fail"), ("head.weight", 0.9, "fail")],
)
def test_fusion_with_sp_excuses_only_a_gradient_of_some_positions(parameter, rest, outcome):
    name = "llama-dp2-tp2-sp-zero1-bf16-O2-mastergrad-tensorfusion"
    wrong = found("reduction/mismatch", 0, parameter, factor=0.18, rest=rest)
    assert explained(name, found("replicas/gradient", 0, "norm.weight"), wrong).verdict == outcome


@pytest.mark.parametrize(("error", "outcome"), [(4.3e6, "known-bug"), (2.0**24, "fail")])
def test_a_rounded_rate_is_excused_and_a_rate_of_zero_is_not(error, outcome):
    findings = found("updates/weight", error=error), found("loss/mismatch", step=17)
    verdict = explained("mlp-fp16-O2-sgd-tinylr-biggrad", *findings, errors={"update": error})
    assert verdict.verdict == outcome


@pytest.mark.parametrize(("saved", "outcome"), [(640, "known-bug"), (0, "fail")])
def test_a_biased_linear_does_not_excuse_a_stage_that_saves_nothing(saved, outcome):
    finding = found("memory/sharding", saved=saved)
    assert explained("mlp-dp2-zero2-fp32-memory", finding).verdict == outcome


@pytest.mark.parametrize(
    ("rows", "dp", "can_show"), [(1, 2, True), (6, 4, True), (6, 2, False), (7, 4, False)]
)
def test_whether_a_shard_is_empty_depends_on_the_rows_and_the_ranks(rows, dp, can_show):
    run = RunDescription("mine", dp=dp, zero=3, observed_traits=frozenset({f"rows={rows}"}))
    sign = known_bugs.BUGS_BY_ID["empty-shard-skips-collectives"].signs[0]
    assert sign.hits(run) == can_show
