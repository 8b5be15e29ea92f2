"""Signs of the bugs in fusion, overlap and the other options of production runs."""

from ampcheck.cases.case import Case
from ampcheck.known_bugs.signs import (
    COPIES_PART,
    DRIFT,
    WRONG_GRADIENTS,
    Sign,
    found,
    is_mlp,
    is_own_model,
    raised,
    stopped,
)

_PASSES = "paddle.distributed.passes"
_CONTEXT = "paddle.distributed.auto_parallel.intermediate.context_parallel"
_TWINS_DRIFT = ("static/loss", "fusion/loss")
_WRONG_EVERYWHERE = ("static/gradient", "fusion/gradient", *_TWINS_DRIFT, *WRONG_GRADIENTS)


def _fuses_whole_gradients(case: Case) -> bool:
    has_biases = case.model in ("mlp", "gpt", "qwen") or is_own_model(case)
    gathers = case.has("fusedrms") or (has_biases and not case.has("legacylinear"))
    return gathers and case.has("tensorfusion") and not case.has("static")


def _mixes_gradients(case: Case) -> bool:
    has_norms = case.model == "gpt" or is_own_model(case)
    return has_norms and case.has("static") and case.precision == "fp16-O2" and not case.has("sgd")


def _splits_other_matmuls(case: Case) -> bool:
    return case.has("splitbackward") and not case.has("flashattn") and not is_mlp(case)


SIGNS = {
    "fusion-sums-whole-gradients": (
        Sign(
            _fuses_whole_gradients,
            found("reduction/mismatch", "clipping/mismatch"),
            _WRONG_EVERYWHERE,
            certain=False,
        ),
    ),
    "passes-rename-parameters": (
        Sign(
            lambda case: case.has("static") and case.has("tensorfusion"),
            found("updates/weight"),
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
            raised("ValueError", through=_PASSES),
            certain=lambda case: not is_own_model(case),
        ),
    ),
    "static-mixed-gradients-crash": (
        Sign(
            _mixes_gradients,
            stopped("paddle.static.amp", "paddle.optimizer.adamw", by=("died",)),
            certain=lambda case: not is_own_model(case),
        ),
    ),
    "all-to-all-forgets-other-axes": (
        Sign(
            lambda case: case.has("alltoall") and case.dp > 1,
            raised("ValueError", through="paddle.distributed.auto_parallel.moe_utils"),
        ),
    ),
    "context-all-to-all-rejects-tp": (
        Sign(
            lambda case: case.cp > 1 and case.tp > 1 and not case.has("ring"),
            raised("AssertionError", inside=_CONTEXT),
        ),
    ),
    "vpp-loses-split-chunk": (
        Sign(
            lambda case: (
                case.has("static")
                and case.has("vpp")
                and (case.has("flashattn") or is_own_model(case))
            ),
            raised("ValueError", inside=f"{_PASSES}.pipeline_scheduler_pass.pipeline_vpp"),
            certain=lambda case: case.model == "llama" and not case.has("fusedrope"),
        ),
    ),
    "zero-bubble-is-refused": (
        Sign(
            lambda case: case.has("zbh1", "zbvpp"),
            raised("AssertionError", inside="paddle.distributed.auto_parallel.static.pir_pass"),
        ),
    ),
    "tp-overlap-is-ignored": (
        Sign(lambda case: case.has("tpoverlap"), found("features/ignored", feature="tpoverlap")),
    ),
}
