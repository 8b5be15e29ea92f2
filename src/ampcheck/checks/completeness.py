"""The run recorded all that its words promise. The other checks pass when they get nothing."""

from ampcheck.checks.evidence import Evidence, Results


def check(evidence: Evidence) -> Results:
    case, trace = evidence.case, evidence.trace
    roles = {
        "weight": True,
        "raw": True,
        "drawn": case.has("lazy"),
        f"micro{case.micro_batches - 1}": case.micro_batches > 1,
    }
    probes = {
        "autocast": case.level is not None and not case.has("static"),
        "randomness": case.has("dropout"),
        "loader": case.has("loader"),
    }
    absent = [
        f"{role} tensors" for role, is_due in roles.items() if is_due and not trace.role(role)
    ]
    absent += [
        f"{name} probe"
        for name, is_due in probes.items()
        if is_due and not all(rank.probes.get(name) for rank in trace.ranks)
    ]
    # With micro-batches, a static graph cannot run without training.
    if trace.validation_loss is None and not (case.has("static") and case.micro_batches > 1):
        absent.append("validation loss")
    if absent:
        message = f"the ranks recorded no {', no '.join(absent)}, so a pass would prove too little"
        yield evidence.finding("run/no-evidence", message)
