"""One case, from its name to its verdict."""

import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ampcheck import known_bugs
from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import MODELS, ModelRef
from ampcheck.cases.orders import LongRun
from ampcheck.cases.recipe import Recipe, RunSpec
from ampcheck.checks.outcome import conclude
from ampcheck.checks.verdict import Facts, Finding, Verdict
from ampcheck.data import prepare_tokens
from ampcheck.launch import RankFailure, Unavailable, paddle_build
from ampcheck.running import diagnosis
from ampcheck.running.comparisons import Comparisons
from ampcheck.running.runs import Runs
from ampcheck.running.session import blank_fields
from ampcheck.settings import Settings

_KNOWN_HANG_SECONDS = 3.0


@dataclass
class Runner:
    runs: Runs
    settings: Settings
    log_root: Path
    patches: tuple[str, ...] = ()
    """Faults or workarounds. A fault goes into the fp32 references too."""
    diagnose: bool = True
    checkpoint: LongRun | None = None

    def judge(self, case: Case, model: ModelRef | None = None) -> Verdict:
        model = model or MODELS[case.model]
        started, logs = time.monotonic(), self.log_root / case.name
        verdict = self._blank_verdict(case, model)
        if case.gpu_only and self.runs.launcher.device == "cpu":
            return conclude(verdict, skip_reason=case.gpu_only)
        spec = RunSpec(
            case,
            self._recipe(case, model),
            model.source,
            patches=self.patches,
            checkpoint=self.checkpoint,
        )
        version = paddle_build().version
        if known_bugs.expects_hang(case, version, (*self.patches, *self.settings.fixed_bugs)):
            spec = replace(spec, stall_seconds=_KNOWN_HANG_SECONDS)
        try:
            self.examine(spec, verdict, logs)
        except Unavailable as reason:
            if self.settings.strict:
                verdict.findings.append(Finding("run", "unavailable", str(reason)))
            conclude(verdict, skip_reason=str(reason))
        else:
            if verdict.verdict in ("fail", "error") and self.diagnose:
                verdict.notes[:0] = diagnosis.diagnose(
                    self.runs, self._examine_half, spec, verdict, logs / "diagnosis"
                )
        if verdict.verdict in ("fail", "error", "inconclusive"):
            verdict.log_dir = str(logs)
        else:
            shutil.rmtree(logs, ignore_errors=True)
        verdict.seconds = time.monotonic() - started
        return verdict

    def examine(self, spec: RunSpec, verdict: Verdict, logs: Path) -> None:
        """Train the case and all that it is compared with, run every check, and conclude."""
        case, version, fixed = spec.case, paddle_build().version, self.settings.fixed_bugs
        bounds = self.settings.tolerances.bounds(case.dtype, case.level, case.model)

        def is_spoiled(first: Verdict) -> bool:
            return known_bugs.has_spoiled(first, case, version, (*spec.patches, *fixed))

        try:
            Comparisons(self.runs, logs).judge(spec, bounds, verdict, is_final=is_spoiled)
        except RankFailure as failure:
            message = f"{failure.summary}\n{failure.details}"
            ranks, facts = tuple(failure.ranks), Facts(failure.facts)
            verdict.findings.append(Finding("run", failure.kind, message, ranks=ranks, facts=facts))
        known_bugs.explain(verdict, case, version, spec.patches, fixed)
        conclude(verdict)

    def _examine_half(self, spec: RunSpec, logs: Path) -> Verdict:
        verdict = Verdict(spec.case.name, "inconclusive")
        self.examine(spec, verdict, logs)
        return verdict

    def _recipe(self, case: Case, model: ModelRef) -> Recipe:
        settings = self.settings
        text: dict[str, Any] = {}
        if settings.data and "text" in model.supports:
            tokens = prepare_tokens(
                settings.data,
                tokenizer=settings.tokenizer,
                dtype=settings.data_dtype,
                cache=settings.data_cache,
                notify=self.runs.notify,
            )
            text = {"tokens": tokens, "validation_fraction": settings.validation_fraction}
        return Recipe.of(case, seed=settings.seed, steps=settings.steps, **text)

    def _blank_verdict(self, case: Case, model: ModelRef) -> Verdict:
        fields = blank_fields(case, model, self.settings, self.patches)
        return Verdict(verdict="inconclusive", patches=list(self.patches), **fields)
