"""auto_cast obeys its level and its lists, nests, ends, and is the same when recomputed."""

from ampcheck.cases.description import RunDescription
from ampcheck.checks.evidence import Evidence, Results, and_more
from ampcheck.checks.needs import AMP, CASES, Scope, Stage, declare, probe


@declare(
    "autocast",
    Stage.DTYPES,
    CASES,
    AMP,
    Scope("dygraph mode", lambda e: not e.has("static")),
    probe("autocast"),
)
def check(evidence: Evidence) -> Results:
    wrong: dict[tuple[str, str, str, str], list[int]] = {}
    for rank, seen in enumerate(evidence.trace.ranks):
        for situation, dtypes in seen.probes.autocast.items():
            for op, dtype in dtypes.items():
                if dtype != (wanted := expected_dtypes(evidence.run, situation)[op]):
                    wrong.setdefault((op, dtype, wanted, situation), []).append(rank)
    if wrong:
        (op, dtype, wanted, situation), ranks = next(iter(wrong.items()))
        message = f"{op} gives {dtype}, not {wanted}, under auto_cast ({situation})"
        yield evidence.finding(
            "autocast/dtype",
            message + and_more(len(wrong)),
            ranks=ranks,
            facts={
                "op": op,
                "found": dtype,
                "wanted": wanted,
                "situation": situation,
                "count": len(wrong),
            },
        )


def expected_dtypes(run: RunDescription, situation: str) -> dict[str, str]:
    """Return each probe op's dtype.

    The probe gives matmul fp32 inputs, softmax and silu a half input, and add one of each.
    """
    half, level = run.dtype, run.level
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
