"""Signs of the bugs in the backward pass, in recompute and in master gradients."""

from ampcheck.cases.case import Case
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.known_bugs.signs import (
    MIXED_DTYPES,
    TENSOR_METHODS,
    Sign,
    breaks,
    found,
    has_bias,
    is_mlp,
    is_own_model,
    is_tied,
    raised,
    stays_half,
    stopped,
)


def _shows_rounded_sums(case: Case) -> bool:
    """Micro-batches are added in fp32, after which no rounding to half can be told."""
    return case.mastergrad and case.dp > 1 and case.micro_batches == 1


def _casts_in_recompute(case: Case) -> bool:
    """Stages 2 and 3 have hooks of their own, and a later micro-batch makes up for the first."""
    is_reentrant = case.has("recompute") and not case.has("nonreentrant")
    return is_reentrant and case.mastergrad and case.zero < 2 and case.micro_batches == 1


def _first_stays_half(finding: Finding, verdict: Verdict) -> bool:
    """Or the second parameter, after an embedding that is tied or excluded."""
    return stays_half(finding, verdict) and finding.parameter in list(verdict.layer_errors)[:2]


_STAYS_HALF = found("dtypes/raw", "dtypes/gradient", step=0, where=_first_stays_half)
_OUT_OF_RANGE = "IndexError: .*The end row index is out of bound"

SIGNS = {
    "tied-gradient-reduced-in-half": (
        Sign(
            lambda case: _shows_rounded_sums(case) and is_tied(case),
            found("dtypes/reduced-in-half", parameter="embed.weight"),
        ),
    ),
    "linear-gradient-not-partial": (
        Sign(lambda case: case.has("contracts") and case.dp > 1, breaks("linear-gradient")),
        Sign(
            lambda case: case.zero >= 2 and is_own_model(case),
            found("placements/gradient", axis="dp", wanted="S"),
            certain=False,
        ),
        # SGD's kernel moves the master weight to where the gradient is.
        Sign(
            lambda case: case.zero == 2 and case.level == "O2" and case.has("sgd"),
            found("placements/master", axis="dp", found="R", where=has_bias),
            certain=False,
        ),
    ),
    "split-input-reduces-in-half": (
        Sign(
            lambda case: _shows_rounded_sums(case) and case.tp > 1 and case.model == "qwen",
            found("dtypes/reduced-in-half", parameter="block0.attention_norm.weight"),
            certain=False,
        ),
    ),
    "recompute-ends-master-grad-early": (
        Sign(_casts_in_recompute, _STAYS_HALF, certain=is_mlp),
        # Summing, unscaling or clipping in half then rounds what the twin does not.
        Sign(
            lambda case: (
                _casts_in_recompute(case)
                and (case.dp > 1 or case.sp or case.dtype == "fp16" or case.has("clip"))
            ),
            _STAYS_HALF,
            ("recompute/differs",),
            certain=False,
        ),
    ),
    "conv-gradient-with-split-filter": (
        # The CPU's kernel raises IndexError. cuDNN rejects the shapes, or the process aborts.
        Sign(
            lambda case: case.zero == 3 and case.model in ("conv3d", "resnext"),
            stopped(TENSOR_METHODS, error=_OUT_OF_RANGE, signal="SIGABRT"),
            certain=lambda case: case.model == "conv3d",
        ),
        Sign(
            lambda case: case.zero == 3 and is_own_model(case),
            raised(_OUT_OF_RANGE, inside=TENSOR_METHODS),
            certain=False,
        ),
    ),
    "rnn-crashes-on-a-mesh": (
        Sign(
            lambda case: is_own_model(case) and case.ranks > 1,
            stopped(
                "paddle.nn.layer.rnn", error="ValueError: .*contains DistTensor", signal="SIGSEGV"
            ),
            certain=False,
        ),
    ),
    "recompute-forgets-use-promote": (
        # The MLP's ops never meet two dtypes. Whether a model's do depends on its other words.
        Sign(
            lambda case: case.has("recompute") and case.has("nopromote"),
            found("recompute/differs", step=0),
            certain=lambda case: case.model == "llama",
        ),
    ),
    "cross-entropy-gradient-is-fp32": (
        # The suite's other models cast their logits.
        Sign(
            lambda case: (
                (case.model, case.dtype, case.level) == ("relunet", "bf16", "O2") and case.ranks > 1
            ),
            stopped(TENSOR_METHODS, error=MIXED_DTYPES),
        ),
    ),
    "split-gradient-has-no-dtype": (
        Sign(
            lambda case: not is_mlp(case) and (case.pp > 1 or case.has("submesh")),
            raised("TypeError: .*Type promotion only support", inside=TENSOR_METHODS),
            certain=lambda case: (
                case.model == "llama" and not (case.schedule or case.has("static"))
            ),
        ),
    ),
    "nonreentrant-raises-off-mesh": (
        Sign(
            lambda case: (
                case.has("nonreentrant")
                and ((case.pp > 1 and not case.schedule) or case.has("submesh"))
            ),
            raised("OSError: .*has not been initialized", inside=TENSOR_METHODS),
        ),
    ),
}
