"""auto_cast obeys its level and its lists, nests, ends, and is the same when recomputed."""

from ampcheck.case import Case
from ampcheck.checks.evidence import Evidence, Results, others


def check(evidence: Evidence) -> Results:
    wrong: dict[str, list[int]] = {}
    for rank, seen in enumerate(evidence.trace.ranks):
        for situation, dtypes in seen.probes.get("autocast", {}).items():
            for op, dtype in dtypes.items():
                if dtype != (wanted := expected_dtypes(evidence.case, situation)[op]):
                    message = f"{op} gives {dtype}, not {wanted}, under auto_cast ({situation})"
                    wrong.setdefault(message, []).append(rank)
    if wrong:
        message, ranks = next(iter(wrong.items()))
        yield evidence.finding("autocast/dtype", message + others(len(wrong)), ranks=ranks)


def expected_dtypes(case: Case, situation: str) -> dict[str, str]:
    """matmul takes fp32 inputs, softmax and silu a half one, and add one of each."""
    half, level = case.dtype, case.level
    if situation == "outside" or situation.endswith((", disabled", "disabled inside")):
        return {"matmul": "fp32"}
    if situation == "other dtype":
        return {"matmul": "fp16" if half == "bf16" else "bf16"}
    if situation == "other level":
        level = "O1" if level == "O2" else "O2"
    dtypes = {
        "matmul": half,
        "softmax": "fp32" if level == "O1" else half,
        "silu": half,
        "add": "fp32",
    }
    if situation == "no promotion" and level == "O2":
        dtypes["add"] = half
    if situation.endswith("custom lists") and not situation.startswith("after"):
        dtypes |= {"matmul": "fp32", "softmax": half, "silu": "fp32"}
    return dtypes
