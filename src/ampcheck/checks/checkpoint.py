"""Right after loading, the state is the one that was saved, bit for bit, under any layout."""

from ampcheck.checks.evidence import Evidence, Found, Results
from ampcheck.checks.needs import Scope, Stage, declare, probe
from ampcheck.checks.verdict import Facts
from ampcheck.record.series import Series, differing_rows

_RESUMED = Scope(
    "runs that load a checkpoint",
    lambda e: e.has("resume") or any(rank.probes.checkpoint for rank in e.trace.ranks),
)


@declare(
    "checkpoint", Stage.FEATURES, _RESUMED, probe("checkpoint"), absent="checkpoint/not-resumed"
)
def check(evidence: Evidence) -> Results:
    trace = evidence.trace
    resumes = [rank.probes.checkpoint for rank in trace.ranks]
    if not trace.role("saved weight"):
        yield evidence.no_evidence("checkpoint", "no saved tensors")

    found: list[Found] = []
    for role, by_name in trace.tensors.items():
        when, _, kind = role.partition(" ")
        for name, saved in by_name.items() if when == "saved" else ():
            loaded = trace.role(f"loaded {kind}").get(name)
            for step in saved.steps:
                if difference := _difference(saved, loaded, step):
                    found.append(
                        (step, name, f"after loading, its {kind} {difference}", {"tensor": kind})
                    )
    yield from evidence.first_of("checkpoint/tensor-not-restored", found)

    for by_rank in zip(*resumes, strict=False):
        for key in by_rank[0].saved:
            pairs = [(repr(resume.loaded[key]), repr(resume.saved[key])) for resume in by_rank]
            if ranks := [rank for rank, (new, old) in enumerate(pairs) if new != old]:
                new, old = pairs[ranks[0]]
                message = f"after loading, the {key} is {new}, and {old} was saved"
                code, facts = "checkpoint/state-not-restored", Facts(state=key)
                yield evidence.finding(code, message, by_rank[0].step, ranks=ranks, facts=facts)
                return


def _difference(saved: Series, loaded: Series | None, step: int) -> str | None:
    if loaded is None or step not in loaded.steps:
        return "is missing"
    old, new = saved.at([step]), loaded.at([step])
    if new.layouts[0].dtype != old.layouts[0].dtype:
        return f"is {new.layouts[0].dtype}, and {old.layouts[0].dtype} was saved"
    if differing_rows(old.values, new.values):
        return "is not the one that was saved"
    agreed = all(at != step for at, _ in saved.disagreements)
    if agreed and any(at == step for at, _ in loaded.disagreements):
        return "differs between replicas"
    return None
