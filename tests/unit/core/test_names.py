"""Each case has one name, input is forgiving, and a case that cannot run says why."""

import re
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ampcheck.cases import matrix
from ampcheck.cases.case import Case, parse_case, parse_dtype
from ampcheck.cases.features import FEATURES, Word
from ampcheck.cases.model_refs import MODELS
from ampcheck.cases.support import checked_case, refusal
from ampcheck.errors import UsageError

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@st.composite
def names(draw):
    degrees = [f"{axis}{draw(st.integers(1, 16))}" for axis in ("dp", "tp", "pp")]
    extras = st.sets(st.sampled_from(["sp", "zero2", "mastergrad", *FEATURES]), max_size=6)
    precision = st.sampled_from(["fp32", "fp16", "fp16-O2", "bf16-O1", "bf16-O2"])
    model = st.sampled_from(list(MODELS))
    return "-".join([draw(model), *degrees, draw(precision), *sorted(draw(extras))])


@quick
@given(names(), st.data())
def test_a_name_round_trips_in_any_order_case_and_separator(name, data):
    case = parse_case(name)
    assert parse_case(case.name) == case
    words = data.draw(st.permutations(case.name.swapcase().split("-")))
    assert parse_case(data.draw(st.sampled_from("-_ ,")).join(words)).name == case.name


@quick
@given(st.text(max_size=20) | st.text("mlpdtfb1620-O", max_size=20).map("mlp-".__add__))
def test_any_text_is_a_case_or_a_usage_error(text):
    try:
        case = checked_case(text)
    except UsageError:
        return
    assert checked_case(case.name) == case


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("O2-BF16-pp2-mp2-dp2-Llama", "llama-dp2-tp2-pp2-bf16-O2"),
        ("mlp dp2 sharding2 float16 master_grad", "mlp-dp2-zero2-fp16-O2-mastergrad"),
        ("mlp-dp1-tp1-pp1", "mlp-fp32"),
        (" mlp--bfloat16-bf16 ", "mlp-bf16-O1"),
        ("mlp-nonreentrant", "mlp-fp32-recompute-nonreentrant"),
        ("mlp-pp2-1f1b-accum", "mlp-pp2-fp32-1f1b"),
        ("gpt-tied", "gpt-fp32"),
    ],
)
def test_other_spellings_are_accepted_and_defaults_left_out(text, name):
    assert checked_case(text).name == name


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("lama-dp2-bf16-O2", "Did you mean llama-dp2-bf16-O2?"),
        ("mlp-dp2-fp16-02", "Did you mean mlp-dp2-fp16-O2?"),
        ("mlp-dp2-fp61-recompte", "Did you mean mlp-dp2-fp16-O1-recompute?"),
        ("dp2-fp16", "Did you mean mlp-dp2-fp16?"),
        ("mlp-dp0", "'dp0' is unknown"),
        ("mlp-dp2-zero4", "'zero4' is unknown"),
        ("mlp-dp2-dp4", "gives dp twice"),
        ("mlp-fp16-bf16", "gives dtype twice"),
        ("mlp-fp16-bf16-qqq", "'qqq' is unknown"),
        ("", "names no model"),
    ],
)
def test_a_wrong_name_gets_its_cause_and_the_nearest_right_one(text, said):
    with pytest.raises(UsageError, match=re.escape(said)):
        checked_case(text)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("mlp-dp64-tp2", "128 ranks"),
        ("mlp-dp2-sp", "add tp2"),
        ("mlp-tp2-zero1", "add dp2"),
        ("mlp-dp2-tp2-zero3", "stage 3"),
        ("mlp-loader", "several ranks"),
        ("mlp-dp2-1f1b", "add pp2"),
        ("moe-tp4-submesh", "use tp2"),
        ("mlp-fp32-O2", "add fp16 or bf16"),
        ("mlp-fp16-O1-mastergrad", "at O2 only"),
        ("mlp-fp32-lists", "add fp16 or bf16"),
        ("mlp-bf16-O1-excluded", "at O2 only"),
        ("mlp-bf16-overflow", "only fp16"),
        ("mlp-fp16-O2-underflow", "add mastergrad"),
        ("resnext-accum", "batch norm"),
        ("mlp-tied", "does not support tied"),
        ("mlp-pp2-1f1b-vpp", "exclude each other"),
        ("mlp-dp2-fp16-static-minimize", "dygraph mode only"),
        ("mlp-pp2-1f1b-loader", "pipeline schedules"),
        ("mlp-dp2-zero1-groups", "parameter groups"),
        ("mlp-dp2-parallelize-groups", "parameter groups"),
        ("mlp-fp16-minimize-groups", "parameter groups"),
        ("mlp-groups-clip", "no global norm"),
        ("mlp-tp2-sp-parallelize", "sequence-parallel"),
        ("mlp-dp2-zero1-bf16-O2-tensorfusion", "add mastergrad"),
        ("mlp-pp2-sendoverlap", "add pp2-1f1b"),
        ("llama-cp2-pp2", "not tested with pp"),
        ("llama-cp2-fleet", "resume or fleet"),
        ("mlp-dp2-zero1-sgd-memory", "nothing to measure"),
        ("llama-cp2-bf16-ring", "does not support ring"),
        ("mlp-dropout-ref64", "no baseline"),
    ],
)
def test_a_case_that_cannot_run_is_refused_with_the_reason(name, reason):
    with pytest.raises(UsageError, match=f"cannot run: .*{reason}"):
        checked_case(name)


def test_the_fp32_and_one_rank_variants_keep_the_features_that_can_run():
    case = checked_case("mlp-dp2-pp2-zero1-bf16-O2-mastergrad-1f1b-clip-lists")
    assert case.in_fp32().name == "mlp-dp2-pp2-zero1-fp32-1f1b-clip"
    assert case.on_one_rank().name == "mlp-bf16-O2-mastergrad-clip-accum-lists"
    assert Case("mlp").in_fp32().on_one_rank() == Case("mlp")


@pytest.mark.parametrize("half", [Case.in_fp32, Case.on_one_rank, Case.twins])
def test_whatever_a_case_is_compared_with_can_run(half):
    for case in matrix.tier("full"):
        others = half(case)
        for other in others.values() if isinstance(others, dict) else [others]:
            other = other.without("memory")  # the stage before stage 1 is measured too
            assert refusal(other, MODELS[case.model]) is None, case


def test_a_twin_lacks_its_feature_and_those_that_imply_it():
    twins = checked_case("mlp-dp2-clip-nonreentrant-setstate").twins()
    assert {twin.name: case.name for twin, case in twins.items()} == {
        "recompute": "mlp-dp2-fp32-clip-resume-setstate",
        "resume": "mlp-dp2-fp32-clip-recompute-nonreentrant",
    }
    assert checked_case("mlp-dp2-relayout").twins() == {}


def test_a_misspelt_feature_is_an_error():
    case = Case("mlp")
    for use in (case.has, case.without, lambda word: Case("mlp", features=frozenset({word}))):
        with pytest.raises(UsageError, match="Did you mean 'overflow'"):
            use("overflwo")
    assert set(typing.get_args(Word)) == set(FEATURES)


def test_dtypes_go_by_several_names():
    assert [parse_dtype(text) for text in ("Half", "BFLOAT16", "fp32")] == ["fp16", "bf16", "fp32"]
    with pytest.raises(UsageError, match="fp8"):
        parse_dtype("fp8")
