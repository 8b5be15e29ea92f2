"""Schedules of the learning rate, saved and loaded."""

import math

from paddle.optimizer import lr

from ampcheck.contracts.bench import contract


@contract(on=["fp16-O1"])
def test_warm_up(bench):
    """A linear warm-up leads into a cosine decay, also when it is saved and loaded.

    Most language models use this schedule.
    """

    def schedule():
        return lr.LinearWarmup(lr.CosineAnnealingDecay(1.0, 8), 2, 0.0, 1.0)

    scheduler, rates = schedule(), []
    for step in range(7):
        if step in (1, 4):
            saved, scheduler = scheduler.state_dict(), schedule()
            scheduler.set_state_dict(saved)
        rates.append(scheduler())
        scheduler.step()
    wanted = [0, 0.5, *((1 + math.cos(math.pi * step / 8)) / 2 for step in range(5))]
    yield "a linear warm-up leads into a cosine decay, across resumes", rates, wanted


_SCHEDULES = (
    lambda: lr.StepDecay(1.0, 2, 0.5),
    lambda: lr.MultiStepDecay(1.0, [2, 5], 0.5),
    lambda: lr.PolynomialDecay(1.0, 4, 0.25, cycle=True),
    lambda: lr.NoamDecay(4, 3),
    lambda: lr.LambdaDecay(1.0, lambda step: 1 / (step + 1)),
    lambda: lr.MultiplicativeDecay(1.0, lambda _: 0.5),
    lambda: lr.OneCycleLR(1.0, 10),
    lambda: lr.CyclicLR(0.25, 1.0, 2),
    lambda: lr.LinearLR(1.0, 6),
    lambda: lr.ReduceOnPlateau(1.0, factor=0.5, patience=2, cooldown=1),
)


@contract(on=["fp16-O1"])
def test_saved_schedules(bench):
    """Each schedule of the learning rate goes on where it was saved."""

    def rates(make, is_resumed):
        scheduler, seen = make(), []
        for _ in range(9):
            scheduler.step(*[1.0] * isinstance(scheduler, lr.ReduceOnPlateau))
            if is_resumed:
                state, scheduler = scheduler.state_dict(), make()
                scheduler.set_state_dict(state)
            seen.append(scheduler())
        return seen

    for make in _SCHEDULES:
        name, wanted = type(make()).__name__, rates(make, False)
        yield f"{name} goes on where it was saved", rates(make, True), wanted
        yield f"{name} changes the rate", len(set(wanted)) > 1, True
