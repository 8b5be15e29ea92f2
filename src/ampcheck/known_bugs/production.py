"""Signs of the bugs in fusion, overlap and the other options of production runs."""

from ampcheck.cases.case import Case
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.known_bugs.signs import (
    COPIES_PART,
    DRIFT,
    WRONG_GRADIENTS,
    Factors,
    Sign,
    found,
    is_mlp,
    is_own_model,
    raised,
    stopped,
    times,
)

_PASSES = "paddle.distributed.passes"
_CONTEXT = "paddle.distributed.auto_parallel.intermediate.context_parallel"
_TWINS_DRIFT = ("static/loss", "fusion/loss")
_WRONG_EVERYWHERE = ("static/gradient", "fusion/gradient", *_TWINS_DRIFT, *WRONG_GRADIENTS)


def _fuses_whole_gradients(case: Case) -> bool:
    has_biases = case.model in ("mlp", "gpt", "qwen") or is_own_model(case)
    gathers = case.has("fusedrms") or (has_biases and not case.has("legacylinear"))
    return gathers and case.has("tensorfusion") and not case.has("static")


def _summed_again(case: Case, _: Verdict) -> Factors:
    """The clip then shrinks all gradients by as much, at the most."""
    return Factors(1 / case.dp if case.has("clip") else case.dp, case.dp)


def _is_one_decay(finding: Finding, _: Verdict) -> bool:
    """Within 1% of the weight, counted in fp32's roundings."""
    return float(finding.facts.get("error", "inf")) <= 0.01 * 2**24


def _mixes_gradients(case: Case) -> bool:
    has_norms = case.model == "gpt" or is_own_model(case)
    return has_norms and case.has("static") and case.precision == "fp16-O2" and not case.has("sgd")


def _splits_other_matmuls(case: Case) -> bool:
    return case.has("splitbackward") and not case.has("flashattn") and not is_mlp(case)


SIGNS = {
    "fusion-sums-whole-gradients": (
        Sign(
            _fuses_whole_gradients,
            times("reduction/mismatch", "clipping/mismatch", factors=_summed_again),
            _WRONG_EVERYWHERE,
            certain=False,
        ),
    ),
    "passes-rename-parameters": (
        Sign(
            lambda case: case.has("static") and case.has("tensorfusion"),
            found("updates/weight", where=_is_one_decay),
            (*_TWINS_DRIFT, *DRIFT),
        ),
        # The replay has one weight where the run has two that part.
        Sign(
            lambda case: case.has("syncshared"),
            found("tied/weight", "tied/master"),
            ("loss/forward", *_TWINS_DRIFT, *WRONG_GRADIENTS),
        ),
    ),
    "shared-sync-is-bypassed": (
        Sign(
            lambda case: case.has("syncshared"),
            found("tied/gradient"),
            ("loss/forward", *COPIES_PART, *_WRONG_EVERYWHERE),
            certain=lambda case: not case.mastergrad,
        ),
    ),
    "split-backward-ignores-transposes": (
        Sign(
            _splits_other_matmuls,
            raised(
                r"ValueError: .*(In operator matmul|Input\(X\) and Input\(Y\))", through=_PASSES
            ),
            certain=lambda case: not is_own_model(case),
        ),
    ),
    "static-mixed-gradients-crash": (
        Sign(
            _mixes_gradients,
            stopped("paddle.static.amp", "paddle.optimizer.adamw", signal="SIGSEGV"),
            certain=lambda case: not is_own_model(case),
        ),
    ),
    "all-to-all-forgets-other-axes": (
        Sign(
            lambda case: case.has("alltoall") and case.dp > 1,
            raised(
                "ValueError: .*The 'shape' in ReshapeOp is invalid",
                through="paddle.distributed.auto_parallel.moe_utils",
            ),
        ),
    ),
    "context-all-to-all-rejects-tp": (
        Sign(
            lambda case: case.cp > 1 and case.tp > 1 and not case.has("ring"),
            raised(r"AssertionError: output (?s:.*)must be Shard\(2\)", inside=_CONTEXT),
        ),
    ),
    "vpp-loses-split-chunk": (
        Sign(
            lambda case: (
                case.has("static")
                and case.has("vpp")
                and (case.has("flashattn") or is_own_model(case))
            ),
            raised(
                "ValueError: Cannot infer chunk_id",
                inside=f"{_PASSES}.pipeline_scheduler_pass.pipeline_vpp",
            ),
            certain=lambda case: case.model == "llama" and not case.has("fusedrope"),
        ),
    ),
    "zero-bubble-is-refused": (
        Sign(
            lambda case: case.has("zbh1", "zbvpp"),
            raised(
                "AssertionError: pipeline scheduler only support",
                inside="paddle.distributed.auto_parallel.static.pir_pass",
            ),
        ),
    ),
    "tp-overlap-is-ignored": (
        Sign(lambda case: case.has("tpoverlap"), found("features/ignored", feature="tpoverlap")),
    ),
}
