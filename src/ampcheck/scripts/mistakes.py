"""Checks for mistakes in a script's own loop. Each message names the line and the fix."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ampcheck import thresholds
from ampcheck.checks.evidence import and_more, shared_steps
from ampcheck.checks.reduction import unscaled
from ampcheck.checks.verdict import Facts, Finding
from ampcheck.record.series import norms
from ampcheck.record.trace import Trace
from ampcheck.scripts.notes import DroppedLoss, StepFacts
from ampcheck.scripts.observed import Observed, StepTest

Findings = Iterator[Finding]

HALVES = ("fp16", "bf16")


def finding(
    code: str,
    message: str,
    line: str,
    step: int | None = None,
    parameter: str | None = None,
    ranks: Sequence[int] = (),
    facts: Facts | None = None,
) -> Finding:
    check, kind = code.split("/")
    message += f" ({line})" * bool(line)
    return Finding(
        check, kind, message, step, parameter, tuple(ranks), facts={"line": line, **(facts or {})}
    )


def check_amp(observed: Observed) -> Findings:
    """AMP takes effect where the script asks for it, and in one dtype."""
    trace, steps = observed.trace, len(observed.trace.steps)
    products = {
        dtype
        for rank in trace.ranks
        for _, kind, _, dtype in rank.computed
        if kind in ("matmul", "product")
    }
    if products == {"fp32"}:
        for step, ranks, facts in observed.first_step(lambda facts: facts.auto_cast_line, steps):
            message = (
                "the script asks for AMP, and every matmul and convolution ran in fp32. "
                "Call the network inside auto_cast"
            )
            yield finding("loop/amp-off", message, facts.auto_cast_line, step, ranks=ranks)
    amp, line = trace.setup.amp, observed.steps[0][0].auto_cast_line
    for name, weight in trace.role("weight").items() if amp.level else ():
        if weight.steps and (own := weight.layouts[0].dtype) in HALVES and own != amp.dtype:
            message = (
                f"the weights are {own}, and auto_cast computes in {amp.dtype}. Give decorate "
                "and auto_cast one dtype"
            )
            yield finding("loop/two-dtypes", message, line, 0, name, weight.ranks)
            return


def check_amp_stays_on(observed: Observed, replay: Trace) -> Findings:
    """Every compared step ran under AMP. Gradients that equal fp32's exactly prove nothing."""
    expected = unscaled(replay)
    is_exact: dict[int, bool] = {}
    for name, raw in unscaled(observed.trace).items():
        for step in shared_steps(raw, expected[name]) if name in expected else ():
            ours, theirs = raw.values_at([step]), expected[name].values_at([step])
            if ours.shape == theirs.shape and (size := norms(theirs)[0]):
                matches = norms(ours - theirs)[0] < thresholds.FP32_MATCH_RTOL * size
                is_exact[step] = is_exact.get(step, True) and matches
    facts = observed.steps[0]
    # A compiled graph hides its dtypes, so auto_cast alone does not show that AMP took effect.
    is_on = [bool(step.auto_cast_line) and not observed.notes.is_compiled for step in facts]
    if off := sorted(step for step in is_exact if is_exact[step] and not is_on[step]):
        message = (
            f"{len(off)} of {len(is_exact)} steps ran without AMP, and compare fp32 with "
            "fp32. Keep AMP on at every step"
        )
        found = finding("loop/amp-off", message, facts[off[0]].backward_line, off[0])
        yield replace(found, inconclusive=True)


def check_losses(observed: Observed) -> Findings:
    """Every loss is finite, also one that the loop drops. No scaler can fix one that is not."""
    if dropped := observed.notes.dropped_losses:
        ranks = [rank for rank, notes in enumerate(observed.rank_notes) if notes.dropped_losses]
        yield dropped_loss_finding(dropped, ranks)
        return
    by_step = list(zip(*(rank.losses for rank in observed.trace.ranks), strict=True))
    found = [
        (step, ranks)
        for step, losses in enumerate(by_step)
        if (ranks := [rank for rank, loss in enumerate(losses) if not math.isfinite(loss or 0)])
    ]
    for step, ranks in found[:1]:
        facts = observed.steps[ranks[0]][step]
        message = (
            f"the loss is {by_step[step][ranks[0]]}. It is not finite at {len(found)} of the "
            f"{len(by_step) - step} steps from here on"
        )
        line = facts.backward_line or facts.line
        yield finding("loss/not-finite", message, line, step, ranks=ranks)
    if not found and not math.isfinite(observed.unstepped_loss or 0):
        message = f"the loss is {observed.unstepped_loss}, and the optimizer never stepped again"
        yield finding("loss/not-finite", message, observed.steps[0][-1].backward_line, len(by_step))


def dropped_loss_finding(dropped: Sequence[DroppedLoss], ranks: Sequence[int]) -> Finding:
    first = dropped[0]
    message = (
        f"the loss is {first.value}, and the loop skips its backward pass. That happens for "
        f"{len(dropped)} batch{'es' * (len(dropped) > 1)}"
    )
    return finding("loss/not-finite", message, first.line, first.step, ranks=ranks)


def check_scaler(observed: Observed) -> Findings:
    """fp16 has a scaler, and the loop scales, unscales and updates once in each step."""
    yield from _check_unscaling(observed)
    for step, ranks, facts in observed.first_step(lambda facts: len(facts.update_lines) > 1):
        message = "the scaler was updated twice for one step, so its scale moves twice as fast"
        message += ". scaler.minimize already updates it" * facts.minimizes
        yield finding("loop/updated-twice", message, facts.update_lines[-1], step, ranks=ranks)
    for step, ranks, facts in observed.first_step(lambda facts: facts.through_scaler):
        if observed.notes.scaler_misses_main_grad:
            message = (
                "MixPrecisionLayer keeps the gradients in main_grad, which a plain GradScaler "
                "neither unscales nor tests for an overflow. Call fleet.init and scaler = "
                "fleet.distributed_scaler(scaler), or use paddle.amp.decorate(master_grad=True)"
            )
            yield finding("loop/scaler-misses-main-grad", message, facts.line, step, ranks=ranks)
    for step, ranks, facts in observed.first_step(lambda facts: facts.new_scaler_line):
        message = "a new scaler reset the loss scale. Make the scaler once, before the loop"
        yield finding("loop/new-scaler", message, facts.new_scaler_line, step, ranks=ranks)
    if (scaler := observed.trace.setup.scaler) and scaler.is_dynamic:
        for step, ranks, facts in observed.first_step(lambda facts: facts.mixes_scalers):
            message = (
                "one scaler scaled the loss and another unscales its gradients, which are wrong "
                "as soon as either scale changes. Step with the scaler that scaled the loss"
            )
            yield finding("loop/other-scaler", message, facts.line, step, ranks=ranks)
    if observed.run.dtype == "fp16" and scaler is None:
        yield _missing_scaler(observed)


def _check_unscaling(observed: Observed) -> Findings:
    def at_a_scale(holds: StepTest) -> Iterator[tuple[int, list[int], StepFacts, float]]:
        for step, ranks, facts in observed.first_step(holds):
            if (scale := observed.trace.ranks[ranks[0]].scales[step]) != 1:
                yield step, ranks, facts, scale

    for step, ranks, facts, scale in at_a_scale(
        lambda f: f.scalings and not (f.through_scaler or f.unscales or f.unscaled_line)
    ):
        message = (
            f"the optimizer received gradients that are still {scale:g} times too large, and "
            "would not skip an overflow. Call scaler.step(optimizer), not optimizer.step()"
        )
        name, line = next(iter(observed.trace.role("gradient")), None), facts.line
        yield finding("loop/still-scaled", message, line, step, name, ranks, {"factor": scale})
    for step, ranks, facts, scale in at_a_scale(lambda f: f.unscaled_line and f.through_scaler):
        message = (
            f"this loss was never scaled, so the scaler made its gradients {scale:g} times "
            "too small. Call scaler.scale(loss).backward()"
        )
        yield finding("loop/loss-not-scaled", message, facts.unscaled_line, step, ranks=ranks)
    for step, ranks, facts, scale in at_a_scale(lambda facts: facts.scaled_clip):
        line, limit = facts.scaled_clip or ("", 0.0)
        if scale > 1 and limit / scale < thresholds.LEAST_UNSCALED_CLIP:
            message = (
                f"the gradients were clipped while still {scale:g} times too large, so the limit "
                f"is really {limit / scale:.3g}, not {limit:g}. Give the optimizer a "
                "grad_clip, or call scaler.unscale_(optimizer) first"
            )
            yield finding("loop/clipped-while-scaled", message, line, step, ranks=ranks)


def _missing_scaler(observed: Observed) -> Finding:
    for step, ranks, facts in observed.first_step(lambda facts: facts.scaler_gave_up):
        message = "Paddle switched the scaler off, since the last auto_cast named another dtype"
        line = facts.backward_line
        return finding("scaling/schedule", message, line, step, None, ranks, {"found": 1})
    message = (
        "the script trains in fp16, auto_cast's default dtype, with no working GradScaler: small "
        'gradients become zero, and no overflow is skipped. Add one, or use dtype="bfloat16"'
    )
    line, all_ranks = observed.steps[0][0].line, range(len(observed.steps))
    return finding("loop/no-scaler", message, line, 0, ranks=all_ranks)


def check_gradients(observed: Observed) -> Findings:
    """Each backward pass's gradients are used by exactly one step."""
    for step, ranks, facts in observed.first_step(lambda facts: facts.repeats):
        message = "the optimizer stepped again on the same gradients, with no backward pass between"
        yield finding("loop/stepped-twice", message, facts.line, step, ranks=ranks)
    for step, ranks, facts in observed.first_step(lambda facts: facts.carried):
        was_skipped = not observed.trace.ranks[ranks[0]].stepped[step - 1]
        message = (
            f"the backward pass added to the gradients of the {'skipped ' * was_skipped}step "
            "before. Call optimizer.clear_grad() after every step"
        )
        yield finding("loop/not-cleared", message, facts.backward_line, step, facts.carried, ranks)
    for step, ranks, facts in observed.first_step(lambda facts: facts.is_emptied):
        message = "the gradients were cleared after the backward pass and before the step"
        yield finding("loop/cleared-before-step", message, facts.line, step, ranks=ranks)
    # A single discarded backward pass may be a dry run.
    for step, ranks, facts in observed.first_step(lambda facts: facts.lost_line, at_least=2):
        message = (
            "this backward pass's gradients were cleared before any step used them. "
            "While accumulating, clear only after the step"
        )
        yield finding(
            "loop/cleared-while-accumulating", message, facts.lost_line, step, ranks=ranks
        )


def check_parameters(observed: Observed) -> Findings:
    """The optimizer holds the parameters that train, and it can move them."""
    trace, line, all_ranks = observed.trace, observed.steps[0][0].line, range(len(observed.steps))
    if not trace.role("raw") and "raw" not in trace.missing:
        message = (
            "none of the optimizer's parameters ever had a gradient. Make the optimizer after the "
            "network that trains is built, replaced or sharded"
        )
        name = next(iter(trace.setup.parameters), None)
        yield finding("loop/no-gradients", message, line, 0, name, all_ranks)
    elif left_out := observed.notes.left_out:
        message = (
            f"this parameter gets gradients, and no optimizer holds it{and_more(len(left_out))}. "
            "Give it to the optimizer, or set its stop_gradient"
        )
        yield finding("loop/not-in-optimizer", message, line, 0, left_out[0], all_ranks)
    rates = [rate for by_optimizer in trace.ranks[0].rates.values() for rate in by_optimizer]
    if len(rates) > 2 and not any(rates):
        message = "the learning rate was 0 at every step. Call the scheduler's step()"
        yield finding("loop/rate-is-zero", message, line, 0, ranks=all_ranks)
    if peek_line := observed.notes.peek_line:
        message = "optimizer.state_dict() took an optimizer step of its own"
        yield finding("placements/initial-weight", message, peek_line, 0, ranks=all_ranks)
    if not observed.steps[0][0].is_eval:
        for step, ranks, facts in observed.first_step(lambda facts: facts.is_eval):
            message = (
                "the network trained in eval mode, so dropout is off and batch norm's statistics "
                "are frozen. Call train() after validating"
            )
            yield finding("loop/eval-mode", message, facts.backward_line, step, ranks=ranks)


def check_rows(observed: Observed) -> Findings:
    """Data-parallel ranks read different rows.

    An input that never changes proves nothing, since the rows may reach the loss in another way.
    """
    weights = [weight for weight in observed.trace.role("weight").values() if weight.steps]
    layout = weights[0].layouts[0] if weights else None
    if not layout or len(layout.ranks) == 1:
        return
    if observed.notes.is_dense:
        parts = math.prod(axis.size for axis in layout.axes if axis.name in ("dp", "sharding"))
    else:
        parts = 1 + observed.any_step(lambda facts: facts.has_split_input)
    batches = [[str(facts.batch) for facts in observed.steps[rank]] for rank in layout.ranks]
    if len(set(map(tuple, batches))) < parts and len(set(batches[0])) > 1:
        message = (
            f"data-parallel ranks read the same rows at all {len(batches[0])} steps, and repeat "
            "each other's work. Use a DistributedBatchSampler, or seed the data with the rank"
        )
        line = observed.steps[layout.ranks[0]][0].backward_line
        yield finding("loader/not-a-partition", message, line, 0, ranks=layout.ranks)


def check_averages(observed: Observed) -> Findings:
    """A moving average of the weights follows them."""
    for name, average in observed.notes.averages.items():
        if average.updates > 1 and average.stuck > thresholds.MOST_STUCK_IN_AVERAGE * average.due:
            loss = "are lost in the copies that state_dict() makes under save_dtype"
            message = (
                f"the script keeps an average of the weights in {average.dtype}, and "
                f"{average.stuck / average.due:.0%} of its updates "
                f"{loss if average.is_copied else 'rounded away'}. Keep it in fp32: copy the "
                "network before paddle.amp.decorate, and cast the weights to float32"
            )
            yield finding("updates/average-stuck", message, average.line, 1, name)
            return
