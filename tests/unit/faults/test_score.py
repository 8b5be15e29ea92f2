import contextlib
from dataclasses import dataclass, replace

import fault_score
import msgspec
import pytest
from fault_score import Scorer

from ampcheck.cases.case import parse_case
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.patches import patching
from ampcheck.report.scores import read_scores

QUICK = ("clip-leaves-out-half-gradients", "skipped-step-moves", "growth-ratio-ignored")


@pytest.fixture
def score(runner, monkeypatch, tmp_path):
    """The tool's exit status and the faults of its JSON, from the tests' own warm ranks."""
    monkeypatch.setattr(fault_score, "open_runner", lambda *_: contextlib.nullcontext(runner))

    def run(*names):
        status = fault_score.main([*names, "--json", str(tmp_path / "score.json")])
        return status, read_scores(None, None, tmp_path / "score.json").fault_score.faults

    return run


def test_a_few_faults_of_the_catalogue_are_caught(score, own, capsys):
    status, (clip, skip, growth, stale) = score(*QUICK, own("stale"))
    assert status == 0
    assert "clipping/mismatch" in clip.checks
    assert "scaling/not-skipped" in skip.checks
    assert (growth.case, growth.loss_alone) == ("contract-schedule", False)
    assert stale.status == "not-applicable"
    assert "Caught 3 of 3" in capsys.readouterr().out


def test_a_crash_of_the_injection_is_no_catch(score, own, capsys):
    status, (fault,) = score(own("crashing"))
    assert (status, fault.status, fault.checks) == (1, "injection-crashed", [])
    assert "forget_gradient" in capsys.readouterr().out


def test_a_score_of_nothing_is_no_success(score, own):
    assert score(own("stale"))[0] == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["seed-ignord"], "Did you mean seed-ignored?"),
        (["absent.toml"], "cannot read absent.toml"),
        (["--json", "absent/score.json"], "a folder that exists"),
    ],
)
def test_bad_arguments_are_refused_before_any_training(words, message, capsys):
    assert fault_score.main(words) == 2
    assert message in capsys.readouterr().err


def test_the_list_can_be_narrowed_to_an_area(capsys):
    assert fault_score.main(["--list", "clip"]) == 0
    assert {line.split()[1] for line in capsys.readouterr().out.splitlines()} == {"clip"}


@dataclass
class ScriptedRunner:
    faulty: dict
    healthy: dict
    patches: tuple = ()
    diagnose: bool = True

    def judge(self, case):
        findings = (self.faulty if self.patches else self.healthy).get(case.name, [])
        return Verdict(case.name, "fail" if findings else "pass", findings=findings)


LOSS, UPDATE = Finding("loss", "mismatch", "off"), Finding("updates", "weight", "off")
CRASH = Finding("run", "raised", "ValueError")
FAULT = msgspec.structs.replace(patching.lookup("seed-ignored"), cases=("mlp-fp32",), contracts=())


@pytest.mark.parametrize(
    ("faulty", "healthy", "status", "loss_alone"),
    [
        ([], [], "missed", None),
        ([replace(UPDATE, known_bug="some-bug")], [], "missed", None),
        ([UPDATE], [UPDATE], "missed", None),
        ([UPDATE], [CRASH], "missed", None),
        ([CRASH], [CRASH], "missed", None),
        ([UPDATE], [replace(UPDATE, known_bug="on-another-parameter")], "caught", False),
        ([UPDATE, LOSS], [LOSS], "caught", False),
        ([UPDATE, LOSS], [], "caught", True),
    ],
)
def test_only_the_faults_own_findings_count(faulty, healthy, status, loss_alone):
    fault, _ = Scorer(ScriptedRunner({"mlp-fp32": faulty}, {"mlp-fp32": healthy})).score(FAULT)
    assert (fault.status, fault.loss_alone) == (status, loss_alone)


def test_the_search_goes_on_past_a_crash():
    runner = ScriptedRunner({"mlp-fp32": [CRASH], "mlp-tp2-fp32": [UPDATE]}, {})
    search = [parse_case("mlp-dp2-fp32"), parse_case("mlp-tp2-fp32")]
    fault, _ = Scorer(runner, search).score(FAULT)
    assert (fault.status, fault.case) == ("caught", "mlp-tp2-fp32")
