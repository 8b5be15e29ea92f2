"""Bugs in the backward pass, in recompute and in master gradients."""

from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import MODELS
from ampcheck.checks.verdict import Finding, Verdict
from ampcheck.known_bugs.entry import Sign
from ampcheck.known_bugs.terms import has_bias, is_tied

_REDUCED_IN_HALF = r"\[dtypes/reduced-in-half\]"
# The CPU's kernel raises IndexError. cuDNN rejects the shapes, or the process aborts.
_BACKWARD_FAILS = r"\[run/(raised|died)\].*tensor_patch_methods\.py[^\n]* in backward"
_STAYS_HALF = r"\[dtypes/(raw|gradient)\] step 0,.*16, not fp32"


def _shows_rounded_sums(case: Case) -> bool:
    """Micro-batches are added in fp32, after which no rounding to half can be told."""
    return case.mastergrad and case.dp > 1 and case.micro_batches == 1


def _casts_in_recompute(case: Case) -> bool:
    """Stages 2 and 3 have hooks of their own, and a later micro-batch makes up for the first."""
    is_reentrant = case.has("recompute") and not case.has("nonreentrant")
    return is_reentrant and case.mastergrad and case.zero < 2 and case.micro_batches == 1


def _comes_first(finding: Finding, verdict: Verdict) -> bool:
    """Or second, after an embedding that is tied or excluded."""
    return finding.parameter in list(verdict.layer_errors)[:2]


SIGNS = {
    "tied-gradient-reduced-in-half": (
        Sign(
            lambda case: _shows_rounded_sums(case) and is_tied(case),
            rf"{_REDUCED_IN_HALF} step \d+, embed\.weight,",
        ),
    ),
    "linear-gradient-not-partial": (
        Sign(lambda case: case.has("contracts") and case.dp > 1, r"\[contracts/linear-gradient\]"),
        Sign(
            lambda case: case.zero >= 2 and case.model not in MODELS,
            r"\[placements/gradient\].* none is sharded",
            is_certain=False,
        ),
        # SGD's kernel moves the master weight to where the gradient is.
        Sign(
            lambda case: case.zero == 2 and case.level == "O2" and case.has("sgd"),
            r"\[placements/master\].* is R over the data-parallel axis",
            is_certain=False,
            where=has_bias,
        ),
    ),
    "split-input-reduces-in-half": (
        Sign(
            lambda case: _shows_rounded_sums(case) and case.tp > 1 and case.model == "qwen",
            rf"{_REDUCED_IN_HALF} step \d+, block0\.attention_norm\.weight,",
            is_certain=False,
        ),
    ),
    "recompute-ends-master-grad-early": (
        Sign(
            lambda case: _casts_in_recompute(case) and case.model == "mlp",
            _STAYS_HALF,
            where=_comes_first,
        ),
        # Summing, unscaling or clipping in half then rounds what the twin does not.
        Sign(
            lambda case: (
                _casts_in_recompute(case)
                and (case.dp > 1 or case.sp or case.dtype == "fp16" or case.has("clip"))
            ),
            _STAYS_HALF,
            ("recompute/differs",),
            is_certain=False,
            where=_comes_first,
        ),
        Sign(_casts_in_recompute, _STAYS_HALF, is_certain=False, where=_comes_first),
    ),
    "conv-gradient-with-split-filter": (
        Sign(
            lambda case: case.zero == 3 and case.model == "conv3d",
            _BACKWARD_FAILS,
        ),
        Sign(
            lambda case: case.zero == 3 and (case.model == "resnext" or case.model not in MODELS),
            _BACKWARD_FAILS,
            is_certain=False,
        ),
    ),
    "recompute-forgets-use-promote": (
        # The MLP's ops never meet two dtypes. Whether a model's do depends on its other words.
        Sign(
            lambda case: case.has("recompute") and case.has("nopromote") and case.model == "llama",
            r"\[recompute/differs\] step 0,",
        ),
        Sign(
            lambda case: case.has("recompute") and case.has("nopromote"),
            r"\[recompute/differs\] step 0,",
            is_certain=False,
        ),
    ),
    "nonreentrant-raises-off-mesh": (
        Sign(
            lambda case: (
                case.has("nonreentrant")
                and ((case.pp > 1 and not case.schedule) or case.has("submesh"))
            ),
            r"\[run/raised\].*please initialize src tensor.*inner_pack",
        ),
    ),
}
