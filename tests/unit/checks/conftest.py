"""A few real cases are trained once. Each test changes a copy of the evidence and has it judged."""

import copy
import functools
from dataclasses import replace

import pytest

from ampcheck.cases.case import parse_case
from ampcheck.cases.description import ScriptRun
from ampcheck.cases.model_refs import MODELS
from ampcheck.cases.recipe import Recipe, RunSpec
from ampcheck.checks.review import review
from ampcheck.checks.verdict import Verdict
from ampcheck.running.case_references import CaseReferences
from ampcheck.running.references import add_requested_samples
from ampcheck.running.runs import Runs
from ampcheck.tolerances import load_tolerances

CASES = {
    "split": "mlp-tp2-bf16-O2-lazy-repeat",
    "scaled": "mlp-dp2-fp16-O1-clip-overflow",
    "sharded": "mlp-dp2-zero2-bf16-O2-mastergrad-accum",
    "loaded": "mlp-dp2-fp32-loader-sgd-ref64",
    "recomputed": "mlp-fp16-O1-dropout-recompute-lists-underflow",
}


class EvidenceCopy:
    """A copy of one case's evidence, with ways to change it."""

    def __init__(self, evidence):
        self.evidence = copy.deepcopy(evidence)
        self.trace, self.ranks = self.evidence.trace, self.evidence.trace.ranks

    def swap(self, **fields):
        self.evidence = replace(self.evidence, **fields)

    def claim(self, **fields):
        """Pretend that the case asked for something else than what was trained."""
        self.swap(run=replace(self.evidence.run, **fields))

    def make_script(self):
        """Pretend that a user's script trained the same run."""
        run = self.evidence.run
        self.swap(run=ScriptRun(**vars(run), backward_passes=run.micro_batches), recipe=None)

    def values(self, role, name, step, trace=None):
        """A view, to be changed in place."""
        series = (trace or self.trace).role(role)[name]
        return series.values[series.steps.index(step)]

    def relabel(self, role, name, since=0, **fields):
        series = self.trace.role(role)[name]
        series.layouts = [
            replace(layout, **fields) if step >= since else layout
            for step, layout in zip(series.steps, series.layouts, strict=True)
        ]

    def drop(self, role, name, step=None):
        series = self.trace.tensors[role].pop(name)
        if step is not None:
            self.trace.tensors[role][name] = series.at([s for s in series.steps if s != step])

    def verdict(self):
        verdict = Verdict(str(self.evidence.case), "pass")
        review(self.evidence, verdict)
        return verdict

    def codes(self):
        return [finding.code for finding in self.verdict().findings]

    def finding(self, code):
        findings = self.verdict().findings
        matching = [finding for finding in findings if finding.code == code]
        assert matching, f"no {code} among {[str(finding) for finding in findings]}"
        return matching[0]

    def place(self, code):
        finding = self.finding(code)
        return finding.step, finding.parameter


@pytest.fixture(scope="session")
def exhibit(launcher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evidence")
    runs = Runs(launcher, folder / "scratch")

    @functools.cache
    def gather(key):
        case = parse_case(CASES[key])
        spec = RunSpec(case, Recipe.of(case), MODELS[case.model].source)
        bounds = load_tolerances().bounds(case.dtype, case.level, case.model)
        references = CaseReferences(runs, folder / "logs", spec, bounds)
        return add_requested_samples(references.first_evidence(), references)

    return lambda key: EvidenceCopy(gather(key))


@pytest.fixture(params=list(CASES))
def each(exhibit, request):
    return exhibit(request.param)


@pytest.fixture
def split(exhibit):
    return exhibit("split")


@pytest.fixture
def scaled(exhibit):
    return exhibit("scaled")


@pytest.fixture
def sharded(exhibit):
    return exhibit("sharded")


@pytest.fixture
def loaded(exhibit):
    return exhibit("loaded")


@pytest.fixture
def recomputed(exhibit):
    return exhibit("recomputed")
