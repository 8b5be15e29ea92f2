"""What is computed, stored and reduced has the dtype that the level promises."""

import numpy as np

from ampcheck.checks.evidence import Evidence, Results
from ampcheck.halves import rounded
from ampcheck.trace import ParameterSpec

_ROLE_NAMES = {"raw": "accumulated gradient", "master": "master weight"}
_ENOUGH_VALUES = 64
"""So many fp32 sums of half numbers do not all fit a half dtype by chance."""


def check(evidence: Evidence) -> Results:
    yield from _check_stored(evidence)
    yield from _check_computed(evidence)
    if evidence.case.mastergrad and evidence.case.dp > 1:
        yield from _check_reduced_in_fp32(evidence)


def _stored_dtypes(evidence: Evidence, spec: ParameterSpec) -> dict[str, str | None]:
    case = evidence.case
    is_half = case.level == "O2" and not spec.keeps_fp32
    weight = case.dtype if is_half else "fp32"
    gradient = "fp32" if case.mastergrad else weight
    return {
        "weight": weight,
        "master": "fp32" if is_half else None,
        "moment1": "fp32",
        "moment2": "fp32",
        "raw": gradient,
        "gradient": gradient,
    }


def _check_stored(evidence: Evidence) -> Results:
    trace = evidence.trace
    wrong: dict[str, list[tuple[int, str, str]]] = {}
    for name, spec in trace.setup.parameters.items():
        for role, wanted in _stored_dtypes(evidence, spec).items():
            series, label = trace.role(role).get(name), _ROLE_NAMES.get(role, role)
            found = wrong.setdefault(role, [])
            if series:
                found += [
                    (step, name, f"its {label} is {layout.dtype}, not {wanted or 'absent'}")
                    for step, layout in zip(series.steps, series.layouts, strict=True)
                    if layout.dtype != wanted
                ]
            elif role == "master" and wanted and name in trace.role("gradient"):
                found.append((trace.steps[0], name, "it has no master weight"))
    for role, found in wrong.items():
        yield from evidence.first_of(f"dtypes/{role}", found)


def _check_computed(evidence: Evidence) -> Results:
    case = evidence.case
    wanted = {"matmul": case.dtype}
    if case.has("lists"):
        wanted |= {"softmax": case.dtype, "activation": "fp32"}
    elif case.level == "O1":
        wanted["softmax"] = "fp32"
    computed = [entry for rank in evidence.trace.ranks for entry in rank.computed]
    if not any(kind == "matmul" for _, kind, _, _ in computed):
        message = f"no Linear or convolution layer ran, so nothing shows a matmul in {case.dtype}"
        yield evidence.finding("dtypes/no-matmul", message)
    for kind, dtype in wanted.items():
        found = [
            (step, name, f"this {kind} ran in {seen}, not {dtype}")
            for step, seen_kind, name, seen in computed
            if seen_kind == kind and seen != dtype
        ]
        yield from evidence.first_of(f"dtypes/{kind}", found)


def _check_reduced_in_fp32(evidence: Evidence) -> Results:
    """A sum that was rounded to half shows it, whatever dtype it has been given since."""
    trace, found = evidence.trace, []
    # After an op with no SPMD rule, such as batch norm, each rank has the whole batch to itself.
    unsplit = {layer for rank in trace.ranks for layer in rank.probes.get("whole_batch", ())}
    for name, raw in trace.role("raw").items():
        if trace.setup.parameters[name].keeps_fp32 or name.rpartition(".")[0] in unsplit:
            continue
        values = raw.values[np.isfinite(raw.values) & (raw.values != 0)]
        fits = np.array_equal(rounded(values, evidence.case.dtype), values)
        if fits and values.size >= _ENOUGH_VALUES:
            message = (
                f"its sum over the whole batch was rounded to {evidence.case.dtype} before it "
                "became a master gradient"
            )
            found.append((raw.steps[0], name, message))
    yield from evidence.first_of("dtypes/reduced-in-half", found)
