"""What is computed, stored and reduced has the dtype that the level promises."""

import numpy as np

from ampcheck import thresholds
from ampcheck.checks.evidence import ROUNDOFF, Evidence, Found, Results, state_roles
from ampcheck.checks.needs import Scope, Stage, declare, readable, tensors
from ampcheck.checks.verdict import Facts
from ampcheck.record.halves import rounded
from ampcheck.record.trace import ParameterSpec

_ROLE_NAMES = {"raw": "accumulated gradient", "master": "master weight"}


def _stored_dtypes(evidence: Evidence, spec: ParameterSpec) -> dict[str, str]:
    run = evidence.run
    is_half = run.level == "O2" and not spec.keeps_fp32
    weight = run.dtype if is_half else "fp32"
    gradient = "fp32" if run.mastergrad else weight
    return {
        "weight": weight,
        "master": "fp32" if is_half else "absent",
        **dict.fromkeys(state_roles(evidence.trace)[2:], "fp32"),
        "raw": gradient,
        "gradient": gradient,
    }


@declare("dtypes", Stage.DTYPES, tensors("weight"), readable("state"))
def check_stored(evidence: Evidence) -> Results:
    trace = evidence.trace
    wrong: dict[str, list[Found]] = {}
    for name, spec in trace.setup.parameters.items():
        for role, wanted in _stored_dtypes(evidence, spec).items():
            series, label = trace.role(role).get(name), _ROLE_NAMES.get(role, role)
            found = wrong.setdefault(role, [])
            if series:
                for step, layout in zip(series.steps, series.layouts, strict=True):
                    if layout.dtype != wanted and layout.dtype in ROUNDOFF:  # not a counter
                        facts: Facts = {"found": layout.dtype, "wanted": wanted}
                        found.append(
                            (step, name, f"its {label} is {layout.dtype}, not {wanted}", facts)
                        )
            elif role == "master" and wanted == "fp32" and name in trace.role("gradient"):
                found.append((trace.steps[0], name, "it has no master weight"))
    for role, found in wrong.items():
        yield from evidence.first_of(f"dtypes/{role}", found)


@declare("layer dtypes", Stage.DTYPES, readable("amp"))
def check_computed(evidence: Evidence) -> Results:
    run = evidence.run
    wanted = {"matmul": run.dtype}
    if evidence.has("lists"):
        wanted |= {"softmax": run.dtype, "activation": "fp32"}
    elif run.level == "O1" and evidence.case:  # a script may have lists of its own
        wanted["softmax"] = "fp32"
    computed = [entry for rank in evidence.trace.ranks for entry in rank.computed]
    if not any(kind == "matmul" for _, kind, _, _ in computed):
        message = f"no Linear or convolution layer ran, so nothing shows a matmul in {run.dtype}"
        yield evidence.no_proof("dtypes/no-matmul", f"{message}. Give the model such a layer")
    for kind, dtype in wanted.items():
        found: list[Found] = []
        for step, seen_kind, name, seen in computed:
            if seen_kind == kind and seen != dtype:
                facts: Facts = {"found": seen, "wanted": dtype}
                found.append((step, name, f"this {kind} ran in {seen}, not {dtype}", facts))
        yield from evidence.first_of(f"dtypes/{kind}", found)


def _sums_master_gradients(evidence: Evidence) -> bool:
    """Return whether ranks sum master gradients. A script's ranks count as data-parallel."""
    ways = evidence.case.dp if evidence.case else len(evidence.trace.ranks)
    return evidence.run.mastergrad and ways > 1


@declare(
    "reduction dtype",
    Stage.DTYPES,
    Scope("master gradients under data parallelism", _sums_master_gradients),
    tensors("raw"),
)
def check_reduced_in_fp32(evidence: Evidence) -> Results:
    """Find fp32 sums whose values all fit the half dtype, and so were rounded to it."""
    trace, found = evidence.trace, []
    # After an op with no SPMD rule, such as batch norm, each rank computes the whole batch.
    unsplit = {layer for rank in trace.ranks for layer in rank.probes.whole_batch}
    for name, raw in trace.role("raw").items():
        if trace.setup.parameters[name].keeps_fp32 or name.rpartition(".")[0] in unsplit:
            continue
        values = raw.values[np.isfinite(raw.values) & (raw.values != 0)]
        fits = np.array_equal(rounded(values, evidence.run.dtype), values)
        if fits and values.size >= thresholds.LEAST_SAMPLE:
            message = (
                f"its sum over the whole batch was rounded to {evidence.run.dtype} before it "
                "became a master gradient"
            )
            found.append((raw.steps[0], name, message))
    yield from evidence.first_of("dtypes/reduced-in-half", found)
