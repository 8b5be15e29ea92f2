"""State that no optimizer moves, such as buffers and batch norm's statistics, follows fp32's."""

import numpy as np

from ampcheck.checks import floors
from ampcheck.checks.evidence import Errors, Evidence, Found, Results, given, shared_steps
from ampcheck.checks.needs import CASES, FLOOR, REPLAY, Scope, Stage, declare, tensors
from ampcheck.record.series import Series, differing_rows, norms
from ampcheck.record.trace import Trace

_SCOPES = (
    Scope("dygraph mode", lambda e: not e.has("static")),
    Scope(
        "models with buffers or frozen parameters",
        lambda e: bool(_untrained_state(e.trace) or (e.replay and e.replay.role("buffer"))),
    ),
)


@declare("buffers", Stage.GRADIENTS, CASES, *_SCOPES, tensors("weight"), REPLAY, FLOOR)
def check(evidence: Evidence) -> Results:
    trace, expected = evidence.trace, given(evidence.replay).role("buffer")
    kept = _untrained_state(trace)
    # A pipeline schedule records each stage apart, under names of its own.
    lost = [name for name in expected if name not in kept and not given(evidence.case).schedule]
    missing = [(0, name, "no rank holds this buffer") for name in lost]
    yield from evidence.first_of("buffers/missing", missing)
    yield from evidence.first_of("buffers/dtype", _wrong_dtypes(evidence, expected))
    # A layer that runs more often than in the replay also moves its state more often.
    is_comparable = evidence.run.micro_batches == 1 and not evidence.has("recompute")
    yield from _after_a_resume(evidence, expected, is_comparable)

    def measure(run: Trace) -> Errors:
        errors: Errors = {}
        for name, series in (kept if run is trace else run.role("buffer")).items():
            if not (wanted := expected.get(name)):
                continue
            moves = bool(np.ptp(wanted.values, axis=0).any())
            steps = shared_steps(series, wanted)
            if steps := [s for s in steps if is_comparable or not moves or s == 0]:
                ours, theirs = series.values_at(steps), wanted.values_at(steps)
                gaps = np.where(ours == theirs, 0, ours - theirs)  # a mask may hold infinities
                size = norms(np.nan_to_num(wanted.values, posinf=0, neginf=0)).max() or 1.0
                errors[name] = [max(step - 1, 0) for step in steps], norms(gaps) / size
        return errors

    if measure(trace):
        message = "its value is off by {:.3g} of the baseline's norm"
        yield from floors.judge(evidence, "buffers/mismatch", "buffer", measure, message)
    elif expected and not lost:
        yield evidence.no_evidence("buffers", "the run and the replay share no step with buffers")


def _after_a_resume(
    evidence: Evidence, expected: dict[str, Series], is_comparable: bool
) -> Results:
    """Judge buffers by their last value, as an old checkpoint lacks the steps before it.

    A buffer that stays constant in fp32 must stay constant. For any other, evidence is missing.
    """
    baseline, end = evidence.baseline, evidence.trace.steps.stop
    changed, unseen = list[Found](), []
    for name, series in evidence.trace.role("buffer").items():
        final = baseline and baseline.role("buffer").get(name)
        if not (final and final.steps[-1:] == series.steps[-1:] == [end] and name in expected):
            continue
        if not (expected[name].values == final.values[-1]).all():
            unseen += [name] * (is_comparable and shared_steps(series, expected[name]) == [0])
        elif differing_rows(series.values[:1], series.values[-1:]):
            changed.append((end - 1, name, "the buffer has changed by now, and fp32's has not"))
    yield from evidence.first_of("buffers/mismatch", changed)
    if unseen:
        reason = f"the checkpoint does not hold how {unseen[0]} moved. Use a new --checkpoint-dir"
        yield evidence.no_evidence("buffers", reason)


def _untrained_state(trace: Trace) -> dict[str, Series]:
    specs, weights = trace.setup.parameters, trace.role("weight")
    frozen = {
        name: weights[name] for name in weights if name in specs and not specs[name].trainable
    }
    return {name: rows for name, rows in (frozen | trace.role("buffer")).items() if rows.steps}


def _wrong_dtypes(evidence: Evidence, expected: dict[str, Series]) -> list[Found]:
    """Check the dtypes at step 0. Only O2 casts buffers, together with their layer's weights."""
    run, found = evidence.run, list[Found]()
    by_layer = {n.rpartition(".")[0]: s for n, s in evidence.trace.setup.parameters.items()}
    for name, series in evidence.trace.role("buffer").items():
        if name not in expected or series.steps[:1] != [0] or evidence.has("ref64"):
            continue
        own, spec = expected[name].layouts[0].dtype, by_layer.get(name.rpartition(".")[0])
        allowed = [own]
        if run.level == "O2" and not (spec and spec.keeps_fp32):
            allowed = [run.dtype] if spec else [run.dtype, own]
        if (dtype := series.layouts[0].dtype) not in allowed:
            facts = {"found": dtype, "wanted": allowed[0]}
            found.append((0, name, f"this buffer is {dtype}, not {allowed[0]}", dict(facts)))
    return found
