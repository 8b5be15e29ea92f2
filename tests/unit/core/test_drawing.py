import itertools

import pytest

from ampcheck.cases import drawing, matrix
from ampcheck.cases.case import parse_case
from ampcheck.cases.features import FEATURES
from ampcheck.cases.model_refs import MODELS, ModelRef
from ampcheck.cases.support import checked_case
from ampcheck.errors import UsageError


def drawn(seed, count=8, models=MODELS, listed=(), is_usable=lambda _: True):
    return list(itertools.islice(drawing.draw(models, listed, seed, is_usable), count))


def test_a_seed_gives_its_own_valid_cases_and_none_that_is_listed():
    cases = drawn(1)
    assert [checked_case(case.name) for case in cases] == cases == drawn(1) != drawn(2)
    assert len({*cases, *drawn(1, listed=cases)}) == 16


def test_new_triples_are_preferred(monkeypatch):
    def new_triples():
        cases = drawn(3, listed=matrix.tier("pr"))
        return len(set().union(*map(drawing.triples, cases)))

    preferring = new_triples()
    monkeypatch.setattr(drawing, "_CANDIDATES", 1)
    assert preferring > new_triples()


def test_costly_features_get_their_turn(monkeypatch):
    monkeypatch.setattr(drawing, "_CANDIDATES", 1)
    assert {word for case in drawn(0, len(FEATURES)) for word in case.features} == set(FEATURES)


def test_a_users_model_gets_only_what_it_supports(monkeypatch):
    models = {"mine": ModelRef("mine", "mine.py:model", frozenset())}
    assert {(case.model, case.tp, case.pp) for case in drawn(0, 3, models)} == {("mine", 1, 1)}
    monkeypatch.setattr(drawing, "_ATTEMPTS", 20)
    assert drawn(0, models=models, is_usable=lambda _: False) == []


@pytest.mark.parametrize(
    ("fails", "smallest"),
    [
        (lambda case: case.zero and case.has("clip"), "mlp-dp2-zero1-fp32-clip"),
        (lambda case: case.has("overflow") and case.tp > 1, "mlp-tp2-fp16-O1-overflow"),
        (lambda case: case.model == "qwen" and case.mastergrad, "qwen-fp16-O2-mastergrad"),
    ],
)
def test_a_failure_shrinks_to_the_words_that_cause_it(fails, smallest):
    case = parse_case("qwen-dp4-tp2-sp-zero1-fp16-O2-mastergrad-clip-accum-overflow-nonreentrant")
    assert drawing.shrink(case, MODELS, fails).name == smallest


def test_the_full_tier_has_each_stage_precision_and_gradient_word():
    full = matrix.tier("full")
    met = {(case.zero, case.precision, word) for case in full for word in case.features}
    for word, stage, precision in itertools.product(
        matrix.GRADIENT_WORDS, (1, 2, 3), matrix.PRECISIONS
    ):
        if any(matrix.supported([f"llama-dp2-zero{stage}-{precision}-{word}"])):
            assert (stage, precision, word) in met


def test_the_command_shrinks_a_failure_and_exits_with_1(command, monkeypatch):
    from ampcheck.checks.verdict import Finding, Verdict, identity
    from ampcheck.cli import explore

    def judge(runner, case, model):
        findings = [Finding("gradients", "mismatch", "wrong")] * (case.dtype != "fp32")
        return Verdict(verdict="fail" if findings else "pass", findings=findings, **identity(case))

    case = parse_case("gpt-dp2-bf16-O2-clip")
    monkeypatch.setattr(explore, "judge_with_fixes", judge)
    monkeypatch.setattr(drawing, "draw", lambda *_: itertools.repeat(case))
    done = command("explore", "--draws=1", "--device=cpu")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "  mlp-bf16-O1")
    assert command("explore", "--minutes=0").returncode == 2


@pytest.mark.parametrize(
    ("outcomes", "status"),
    [(["skip", "pass", "refused"], 0), (["skip", "skip"], 3), ([], 3), (["refused", "pass"], 2)],
)
def test_a_skip_is_no_draw_and_a_usage_error_ends_the_command(
    command, monkeypatch, outcomes, status
):
    from ampcheck.checks.verdict import Verdict, identity
    from ampcheck.cli import explore

    def judge(runner, case, model):
        if (outcome := outcomes[case.dp - 1]) == "refused":
            raise UsageError("build must return an nn.Layer.")
        return Verdict(verdict=outcome, **identity(case))

    cases = [parse_case(f"mlp-dp{index + 1}") for index in range(len(outcomes))]
    monkeypatch.setattr(explore, "judge_with_fixes", judge)
    monkeypatch.setattr(drawing, "draw", lambda *_: cases)
    assert command("explore", "--draws=1", "--device=cpu").returncode == status


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("finetune-dp2-loader", "one array of inputs"),
        ("finetune-dp2-relayout", "no random numbers"),
        ("longllama-dp4", "dp4 splits each batch 4 ways"),
        ("longllama-dp2-tp2-relayout", "dp4-zero1 splits each batch 4 ways"),
        ("mlp-dp8-accum", "32 ways, and mlp's has 16 rows"),
    ],
)
def test_what_a_built_in_model_cannot_take_is_known_before_it_runs(name, said):
    with pytest.raises(UsageError, match=said):
        checked_case(name)
