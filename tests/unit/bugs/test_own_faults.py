"""No sign in the registry excuses another exception, or another wrong value."""

import json
import math
from dataclasses import replace

import msgspec
import pytest

from ampcheck import known_bugs
from ampcheck.cases.case import parse_case
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.known_bugs import observed
from ampcheck.ops import table
from ampcheck.ops.excuses import Excuses
from ampcheck.ops.property import TrialFailure
from ampcheck.ops.trials import OpTrial

CASE = parse_case("mlp-dp2-tp2-fp16-O2-accum")
SIGNS = [sign for bug in known_bugs.KNOWN_BUGS for sign in bug.signs]
TYPES = (
    "Assertion Attribute Index Key Name NotImplemented OS Runtime System Type UnboundLocal Value"
)
OTHER_ERRORS = [f"{name}Error: (InvalidArgument) 'a typo'" for name in TYPES.split()]
EXCUSES = Excuses(known_bugs.op_signs(observed.RELEASE))


def excusing(code, message="", case=CASE, **facts):
    """The bugs that excuse this finding, if its case, stack, step and parameter are their own."""
    finding = Finding(*code.split("/"), message, facts=facts)
    verdict = Verdict(case.name, "fail", findings=[finding], loss_scales=[512.0])
    anywhere = {"step": None, "where": "True", "inside": "", "through": ()}
    signs = [msgspec.structs.replace(sign, **anywhere) for sign in SIGNS]
    return {sign.bug for sign in signs if sign.symptoms(verdict, case)}


def other_values(fingerprint):
    text, _, numbers = fingerprint.partition(" ~ ")
    yield f"other {fingerprint}"
    for factor in (0, 1.1, -1) if any(map(float, numbers.split())) else ():
        yield f"{text} ~ {' '.join(str(float(number) * factor) for number in numbers.split())}"


def test_no_case_is_excused_for_another_exception():
    assert excusing("run/raised", "raised ValueError: Cannot infer chunk_id")
    for error in OTHER_ERRORS:
        assert not excusing("run/raised", f"rank 0 raised {error}"), error
    aftermaths = {code for sign in SIGNS for code in sign.aftermath_codes}
    assert not aftermaths & {"run/raised", "run/died", "run/hung"}


@pytest.mark.parametrize("check", ["clipping", "reduction", "accumulation"])
def test_no_case_is_excused_for_another_gradient(check):
    assert excusing(f"{check}/mismatch", factor=2, rest=0)
    for factor, rest in ((-1, 0), (1e4, 0), (1, 1), (math.nan, math.nan)):
        assert not excusing(f"{check}/mismatch", factor=factor, rest=rest)


def test_no_contract_is_excused_for_another_exception_or_value():
    for code in {code for sign in SIGNS if sign.contracts for code in sign.codes}:
        for got in (*OTHER_ERRORS, "16 values ~ 0 0 0"):
            assert not excusing(code, broken=json.dumps([["the experiment runs", got]])), code
    recorded = [
        (bug.id, *subject.split("|"), own, parse_case(f"mlp-{setups[0]}"))
        for bug in known_bugs.KNOWN_BUGS
        for subject, results in observed.record_of(bug.id).items()
        for own, setups in results.items()
        if subject.partition("|")[0] in bug.contracts
    ]
    assert recorded
    for bug, contract, claim, own, case in recorded:
        code = f"contracts/{contract}"
        assert excusing(code, "", case, broken=json.dumps([[claim, own]])) == {bug}
        assert not excusing(code, "", case, broken=json.dumps([[claim, own], ["another", own]]))
        for got in (*OTHER_ERRORS, *other_values(own)):
            assert not excusing(code, "", case, broken=json.dumps([[claim, got]])), (bug, got)


def recorded_trials():
    for bug in known_bugs.BUGS_BY_ID.values():
        for op, text, placements, precision, is_uneven, fingerprint in bug.wrong_trials:
            assert text in table.OPS[op], f"{bug.id} records {op}({text}), which is no sample"
            axes = tuple(tuple(axis.split()) for axis in placements.split(", "))
            yield bug.id, OpTrial(table.sample(op, text, is_uneven), axes, precision), fingerprint


def test_no_op_is_excused_for_another_exception_or_value():
    excused = set()
    for bug, trial, own in recorded_trials():
        where = "backward" if ".grad" in own or own.startswith("backward") else "forward"
        for kind in ("raised", "refused", "reference"):
            fault = TrialFailure(
                kind, where, f"the {where} pass raised {OTHER_ERRORS[-1]}", "ValueError"
            )
            assert not EXCUSES.bug_behind(trial, fault), (bug, trial)
            assert not EXCUSES.is_unsupported(trial, fault), trial
        if own.startswith(("value of", "replicas of")):
            subject, _, values = own.partition(": ")
            kind, _, tensor = subject.split()
            fault = TrialFailure(kind, where, "", tensor=tensor, values=values)
            excused.add(EXCUSES.bug_behind(trial, fault).bug)
            for other in other_values(values):
                assert not EXCUSES.bug_behind(trial, replace(fault, values=other)), (bug, trial)
    assert len(excused) > 15
