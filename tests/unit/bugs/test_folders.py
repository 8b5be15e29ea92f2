"""A folder is all that a bug needs, and a mistake in one is reported."""

import re

import pytest

from ampcheck import known_bugs
from ampcheck.cases.case import parse_case
from ampcheck.cases.model_refs import MODELS
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.errors import UsageError
from ampcheck.known_bugs import traits
from ampcheck.known_bugs.entry import read_bug
from ampcheck.own_suite import known_bugs_folder

CASE = parse_case("mlp-dp2-fp16-O1")
TEXT = """
title = "A title"
area = "An area"
severity = "crash"
versions = ">=3.3"
effect = "An effect."
cause = "A cause."
fix = "A fix."
workaround = "A workaround."
[[signs]]
"""


def bug_with(folder, sign):
    (folder / "bug.toml").write_text(TEXT + sign)
    return read_bug(folder / "bug.toml")


def test_a_new_folder_explains_its_finding(tmp_path, monkeypatch):
    bug = bug_with(tmp_path, 'when = "scaler and dp > 1"\nfindings = ["scaling/stuck"]')
    monkeypatch.setattr(known_bugs, "KNOWN_BUGS", (bug,))
    verdict = Verdict(CASE.name, "fail", findings=[Finding("scaling", "stuck", "")])
    known_bugs.explain(verdict, CASE, "3.3.1")
    assert verdict.findings[0].known_bug == tmp_path.name
    assert (bug.releases, bug.setups) == (["3.3.0", "3.3.1"], ["scaler and dp > 1"])


@pytest.mark.parametrize(("by_chance", "notes"), [("false", 1), ("true", 0)])
def test_a_bug_that_shows_by_chance_is_due_but_never_said_to_be_gone(
    tmp_path, monkeypatch, by_chance, notes
):
    bug = bug_with(tmp_path, f'by_chance = {by_chance}\nfindings = ["scaling/stuck"]')
    monkeypatch.setattr(known_bugs, "KNOWN_BUGS", (bug,))
    verdict = Verdict(CASE.name, "pass", losses=[1.0])
    known_bugs.explain(verdict, CASE, "3.3.1")
    assert bug.signs[0].is_due(CASE)
    assert len(known_bugs.fixed_bug_notes([verdict])) == notes


@pytest.mark.parametrize(
    ("sign", "message"),
    [
        ('when = "fp16"', "a sign needs"),
        ('finding = ["dtypes/raw"]', "unknown field `finding`"),
        ('findings = ["run/raised"]', "a crash needs"),
        ('findings = ["reduction/mismatch"]', "needs its `factors`"),
        ('raises = "ValueError"', "type and message"),
        ('hangs = true\naftermath = ["wrong-gradient"]', "neither a code nor"),
        ('hangs = true\nwhen = "bf16 and mlp"', "'mlp' is no trait"),
        ('hangs = true\nwhen = "bf16 and"', "invalid syntax"),
    ],
)
def test_a_mistake_in_a_sign_is_refused(tmp_path, sign, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        bug_with(tmp_path, sign).signs[0].hits(CASE)


def test_every_expression_names_only_traits():
    of_run = traits.of_run(CASE)
    of_finding = traits.of_finding(Finding("dtypes", "raw", ""), Verdict("", "fail"), CASE)
    for sign in (sign for bug in known_bugs.KNOWN_BUGS for sign in bug.signs):
        assert list(traits.values(f"{sign.when}, {sign.certain}", of_run))
        assert list(traits.values(f"{sign.where}, {sign.factors}", of_finding))
    assert {model for models in traits.MODEL_TRAITS.values() for model in models} <= set(MODELS)


def test_every_folder_is_a_bug():
    folders = {file.parent.name for file in known_bugs_folder().glob("*/*") if file.is_file()}
    assert folders == set(known_bugs.BUGS_BY_ID)


def test_a_bug_gives_its_command_and_its_wrong_placements():
    bug = known_bugs.BUGS_BY_ID["conv-gradient-with-split-filter"]
    assert bug.command("my bug.py") == "ampcheck launch -n 2 'my bug.py'"
    assert ("F.conv1d", "S0 S0 =") in {(trial.op, trial.placements) for trial in bug.wrong_trials}
    assert known_bugs.BUGS_BY_ID["astype-casts-nothing"].wrong_trials == []
