"""Reruns a script as its own fp32 reference. Each rerun serves all of the script's trainings."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from ampcheck import thresholds
from ampcheck.launch import RankFailure
from ampcheck.record.trace import Trace
from ampcheck.running import replays
from ampcheck.scripts.judging import OUR_BUG
from ampcheck.scripts.launching import ScriptLauncher, is_own_crash
from ampcheck.scripts.observed import Observed
from ampcheck.scripts.orders import Mode, RerunOrders, ScriptOrders, outputs_file
from ampcheck.scripts.repeatability import difference

_EXTRA_PURPOSE = "running it with stronger noise, to tell a fault from a rare effect of rounding"
_PURPOSES = {
    "fp32": "running it again with AMP off, at the same weights",
    "noisy": "running it a third time with noise, to learn how much rounding can explain",
    "outputs": "running it under AMP again, to save every layer's output",
    "pinned": "running it with AMP off and every layer's output pinned, for a tighter comparison",
    "pinned-noisy": "running it with those outputs pinned and with noise",
    "pinned-moved": "running it with noise on those outputs, to see if that explains an error",
}

Traces = dict[int, Trace]
"""By the training's number."""
Wanted = Mapping[int, RerunOrders]


class Reruns:
    """Each rerun is made when it is first read."""

    def __init__(
        self,
        launcher: ScriptLauncher,
        orders: ScriptOrders,
        trainings: Mapping[int, Observed],
        unusable: Mapping[int, str],
    ) -> None:
        """`orders` are the first run's. `unusable` says why a training gets no references."""
        self._launcher, self._orders, self._trainings = launcher, orders, trainings
        self.failures = dict(unusable)
        """By training: why the latest rerun that it lacks is missing."""
        self._extra: dict[int, Traces] = {}
        self._wanted = {
            number: RerunOrders(replays.first_noise(observed.run, observed.compared_steps))
            for number, observed in trainings.items()
            if number not in unusable
        }

    @cached_property
    def fp32(self) -> Traces:
        return self._rerun("fp32", "fp32", self._wanted)

    @cached_property
    def noisy(self) -> Traces:
        return self._rerun("noisy", "noisy", _only(self._wanted, self.fp32))

    def extra_noisy(self, number: int, seed: int, last_step: int) -> Trace | None:
        """Return a training's replay with stronger noise, which reaches at least `last_step`."""
        if seed not in self._extra:
            wanted = {}
            for other in self.noisy:
                observed = self._trainings[other]
                steps = observed.compared_steps
                if len(self.noisy) == 1:  # with several, the others may ask for this seed too
                    steps = [step for step in steps if step <= last_step]
                noise = replays.extra_noise(
                    observed.trace, observed.run, steps, seed, strength=thresholds.EXTRA_STRENGTH
                )
                wanted[other] = RerunOrders(noise)
            self._extra[seed] = self._rerun(f"extra{seed}", "noisy", wanted)
        return self._extra[seed].get(number)

    def can_pin(self, number: int) -> bool:
        """A static or compiled graph runs no hooks, so its layers' outputs cannot be saved."""
        observed = self._trainings[number]
        return not (observed.run.has("static") or observed.notes.is_compiled)

    @cached_property
    def with_outputs(self) -> Traces:
        """The runs under AMP whose layers' outputs are saved. The first run may be one."""
        ranks = range(self._launcher.job.ranks)
        unsaved = {
            number: orders
            for number, orders in self._to_pin.items()
            if not all(
                outputs_file(self._orders, number, step, rank).exists()
                for step in orders.noise.steps
                for rank in ranks
            )
        }
        saved = {n: self._trainings[n].trace for n in self._to_pin if n not in unsaved}
        return saved | self._rerun("outputs", "outputs", unsaved)

    @cached_property
    def pinned(self) -> Traces:
        return self._rerun("pinned", "fp32", _only(self._to_pin, self.with_outputs))

    @cached_property
    def pinned_noisy(self) -> Traces:
        return self._rerun("pinned-noisy", "noisy", _only(self._to_pin, self.pinned))

    @cached_property
    def pinned_moved(self) -> Traces:
        wanted = copy.deepcopy(_only(self._to_pin, self.pinned))
        for orders in wanted.values():
            orders.noise.moves_pins = True
        return self._rerun("pinned-moved", "noisy", wanted)

    @cached_property
    def _to_pin(self) -> Wanted:
        wanted = {}
        for number in self.noisy:
            observed = self._trainings[number]
            stepped = observed.trace.ranks[0].stepped
            steps = [step for step in observed.compared_steps if stepped[step]]
            last = thresholds.PINNED_LAST_STEPS
            del steps[thresholds.PINNED_DRAWS - last : -last]
            if steps and self.can_pin(number):
                noise = replays.extra_noise(observed.trace, observed.run, steps, seed=1)
                wanted[number] = RerunOrders(noise, is_pinned=True)
        return wanted

    def _rerun(self, name: str, mode: Mode, wanted: Wanted) -> Traces:
        """Return the references that can be used, and keep why each other one cannot."""
        traces, failures = self._launch(name, mode, wanted) if wanted else ({}, {})
        self.failures |= failures
        if name.startswith("extra"):  # the findings name every other failed run
            for reason in dict.fromkeys(failures.values()):
                self._launcher.notify(reason)
        return traces

    def _launch(self, name: str, mode: Mode, wanted: Wanted) -> tuple[Traces, dict[int, str]]:
        positions = (
            self._trainings[number].steps[0][reference.noise.steps[-1]].position
            for number, reference in wanted.items()
        )
        orders = replace(self._orders, mode=mode, steps=max(positions) + 1, references=dict(wanted))
        if orders.forces_fp32:
            orders = replace(orders, plants_overflow=False)
        try:
            reruns = self._launcher.run(name, _PURPOSES.get(name, _EXTRA_PURPOSE), orders) or {}
        except RankFailure as failure:
            reason = f"the {name} run failed: {failure.summary}. See {self._launcher.logs / name}"
            if is_own_crash(failure):
                reason += f". {OUR_BUG}"
            elif name == "fp32":
                reason += ". The script must also run with AMP forced off"
            return {}, dict.fromkeys(wanted, reason)
        traces, failures = {}, {}
        for number, reference in wanted.items():
            steps = reference.noise.steps
            if reason := difference(self._trainings[number], reruns.get(number), steps):
                failures[number] = f"the {name} run {reason}"
            else:
                traces[number] = _with_losses_at(reruns[number].trace, steps)
        return traces, failures


def _only(wanted: Wanted, usable: Traces) -> Wanted:
    return {number: wanted[number] for number in usable}


def _with_losses_at(trace: Trace, steps: list[int]) -> Trace:
    """Drop the losses of other steps, at which a rerun may have had weights of its own."""
    for rank in trace.ranks:
        rank.losses = [loss if step in steps else None for step, loss in enumerate(rank.losses)]
    return trace
