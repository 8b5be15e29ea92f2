"""Runs one case: trains it, judges it, and diagnoses a failure."""

import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path

from ampcheck import known_bugs
from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import BUILT_IN_SOURCES, MODELS, ModelRef
from ampcheck.cases.orders import LongRun
from ampcheck.cases.recipe import Recipe, RunSpec
from ampcheck.checks.outcome import conclude
from ampcheck.checks.review import review
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.data import prepare_tokens
from ampcheck.launch import Unavailable, paddle_build
from ampcheck.running import diagnosis
from ampcheck.running.case_references import CaseReferences
from ampcheck.running.judging import judge
from ampcheck.running.runs import Runs
from ampcheck.running.session import DiagnosisInterrupted, blank_case_verdict
from ampcheck.settings import Settings

_KNOWN_HANG_SECONDS = 3.0


@dataclass
class Runner:
    runs: Runs
    settings: Settings
    log_root: Path
    patches: tuple[str, ...] = ()
    """Faults or fixes to apply to Paddle, also in the fp32 references."""
    diagnose: bool = True
    checkpoint: LongRun | None = None
    headroom: bool = False
    """Whether to measure fp16's headroom in a built-in model too."""

    def judge(self, case: Case, model: ModelRef | None = None) -> Verdict:
        model = model or MODELS[case.model]
        started, logs = time.monotonic(), self.log_root / case.name
        verdict = blank_case_verdict(case, model, self.settings, self.patches)
        verdict.patches = list(self.patches)
        if case.gpu_only and self.runs.launcher.device == "cpu":
            return conclude(verdict, skip_reason=case.gpu_only)
        spec = RunSpec(
            case,
            self._recipe(case, model),
            model.source,
            watches_peaks=self.headroom or model.source not in BUILT_IN_SOURCES,
            patches=self.patches,
            checkpoint=self.checkpoint,
        )
        version = paddle_build().version
        if known_bugs.expects_hang(case, version, (*self.patches, *self.settings.fixed_bugs)):
            spec = replace(spec, stall_seconds=_KNOWN_HANG_SECONDS)
        try:
            verdict = self._train_and_judge(spec, logs, verdict)
        except Unavailable as reason:
            if self.settings.strict:
                verdict.findings.append(Finding("run", "unavailable", str(reason)))
            conclude(verdict, skip_reason=str(reason))
        if verdict.verdict in ("fail", "error", "inconclusive"):
            verdict.log_dir = str(logs)
        else:
            shutil.rmtree(logs, ignore_errors=True)
        try:
            if self.diagnose and verdict.verdict in ("fail", "error"):
                verdict.notes[:0] = diagnosis.diagnose(
                    self.runs, self._train_and_judge, spec, verdict, logs / "diagnosis"
                )
        except KeyboardInterrupt as interrupt:
            verdict.notes.insert(0, "The diagnosis was interrupted.")
            raise DiagnosisInterrupted(verdict) from interrupt
        finally:
            verdict.seconds = time.monotonic() - started
        return verdict

    def _train_and_judge(self, spec: RunSpec, logs: Path, blank: Verdict | None = None) -> Verdict:
        """Train the case and its references, run every check, and conclude."""
        case = spec.case
        bounds = self.settings.tolerances.bounds(case.dtype, case.level, case.model)
        references = CaseReferences(self.runs, logs, spec, bounds)
        blank = blank or Verdict(case.name, "inconclusive")
        return judge(references, review, blank, spec.patches, self.settings.fixed_bugs)

    def _recipe(self, case: Case, model: ModelRef) -> Recipe:
        settings = self.settings
        recipe = Recipe.of(case, settings.seed, settings.steps)
        if not settings.data or "text" not in model.supports:
            return recipe
        tokens = prepare_tokens(
            settings.data,
            tokenizer=settings.tokenizer,
            dtype=settings.data_dtype,
            cache=settings.data_cache,
            notify=self.runs.notify,
        )
        return replace(recipe, tokens=tokens, validation_fraction=settings.validation_fraction)
