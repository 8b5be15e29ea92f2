"""Reruns a script as its own fp32 reference. Each rerun serves all of the script's trainings."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from ampcheck import thresholds
from ampcheck.checks.evidence import Pinned
from ampcheck.launch import RankFailure
from ampcheck.record.trace import Trace
from ampcheck.running import replays
from ampcheck.scripts.judging import OUR_BUG
from ampcheck.scripts.launching import ScriptLauncher, is_own_crash
from ampcheck.scripts.observed import Observed
from ampcheck.scripts.orders import Mode, RerunOrders, ScriptOrders
from ampcheck.scripts.repeatability import difference

_CLOSER_PURPOSE = "running it with stronger noise, to tell a fault from a rare effect of rounding"
_PURPOSES = {
    "fp32": "running it again with AMP off, at the same weights",
    "noisy": "running it a third time with noise, to learn how much rounding can explain",
    "outputs": "running it under AMP again, to save every layer's output",
    "pinned": "running it with AMP off and those outputs pinned, for a tighter comparison",
    "pinned-noisy": "running it with those outputs pinned and with noise",
}


class Reruns:
    def __init__(
        self,
        launcher: ScriptLauncher,
        orders: ScriptOrders,
        trainings: Mapping[int, Observed],
        unusable: Mapping[int, str],
    ) -> None:
        """`orders` are the first run's. `unusable` says why a training gets no references."""
        self._launcher, self._orders, self._trainings = launcher, orders, trainings
        self.unusable = dict(unusable)
        self._closer: dict[int, dict[int, Trace]] = {}

    @cached_property
    def first(self) -> dict[int, tuple[Trace, Trace]]:
        """The fp32 replay and the noisy one. A training that lacks either becomes `unusable`."""
        wanted = {
            number: RerunOrders(replays.first_noise(observed.run, observed.compared_steps))
            for number, observed in self._trainings.items()
            if number not in self.unusable
        }
        plain, plain_failures = self._rerun("fp32", "fp32", wanted)
        noisy, noisy_failures = self._rerun("noisy", "noisy", _only(wanted, plain))
        self.unusable |= plain_failures | noisy_failures
        return {number: (plain[number], noisy[number]) for number in noisy}

    def closer(self, number: int, seed: int, last_step: int) -> Trace | None:
        """Return a training's replay with stronger noise, which reaches at least `last_step`."""
        if seed not in self._closer:
            wanted = {}
            for other in self.first:
                observed = self._trainings[other]
                steps = observed.compared_steps
                if len(self.first) == 1:  # with several, the others may ask for this seed too
                    steps = [step for step in steps if step <= last_step]
                noise = replays.extra_noise(
                    observed.trace, observed.run, steps, seed, strength=thresholds.EXTRA_STRENGTH
                )
                wanted[other] = RerunOrders(noise)
            self._closer[seed] = self._optional_rerun(f"closer{seed}", "noisy", wanted)
        return self._closer[seed].get(number)

    @cached_property
    def pinned(self) -> dict[int, Pinned]:
        """A script cannot repeat a step, so several steps of one noisy run serve as its draws."""
        wanted = {}
        for number in self.first:
            observed = self._trainings[number]
            stepped = observed.trace.ranks[0].stepped
            steps = [step for step in observed.compared_steps if stepped[step]]
            # A static graph runs no hooks, so its layers' outputs cannot be saved.
            if (steps := steps[: thresholds.PINNED_DRAWS]) and not observed.run.has("static"):
                noise = replays.extra_noise(observed.trace, observed.run, steps, seed=1)
                wanted[number] = RerunOrders(noise, is_pinned=True)
        under_amp = self._optional_rerun("outputs", "outputs", wanted)
        plain = self._optional_rerun("pinned", "fp32", _only(wanted, under_amp))
        noisy = self._optional_rerun("pinned-noisy", "noisy", _only(wanted, plain))
        return {
            number: Pinned(
                _ending_with(under_amp[number], wanted[number].noise.steps[-1]).sketched(),
                plain[number].sketched(),
                [noisy[number].sketched()],
            )
            for number in noisy
        }

    def _optional_rerun(
        self, name: str, mode: Mode, wanted: dict[int, RerunOrders]
    ) -> dict[int, Trace]:
        traces, failures = self._rerun(name, mode, wanted)
        for reason in dict.fromkeys(failures.values()):
            self._launcher.notify(reason)
        return traces

    def _rerun(
        self, name: str, mode: Mode, wanted: dict[int, RerunOrders]
    ) -> tuple[dict[int, Trace], dict[int, str]]:
        """Return the references that can be used, and the reason why each other one cannot."""
        if not wanted:
            return {}, {}
        orders = replace(self._orders, mode=mode, steps=self._steps_for(wanted), references=wanted)
        if orders.forces_fp32:
            orders = replace(orders, plants_overflow=False)
        try:
            reruns = self._launcher.run(name, _PURPOSES.get(name, _CLOSER_PURPOSE), orders) or {}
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

    def _steps_for(self, wanted: Mapping[int, RerunOrders]) -> int:
        """Return how many steps of all optimizers together reach the last wanted step."""
        return max(
            self._trainings[number].steps[0][reference.noise.steps[-1]].position + 1
            for number, reference in wanted.items()
        )


def _only(wanted: Mapping[int, RerunOrders], usable: Mapping[int, Trace]) -> dict[int, RerunOrders]:
    return {number: wanted[number] for number in usable}


def _with_losses_at(trace: Trace, steps: list[int]) -> Trace:
    """At other steps, a rerun may have had weights of its own."""
    for rank in trace.ranks:
        rank.losses = [loss if step in steps else None for step, loss in enumerate(rank.losses)]
    return trace


def _ending_with(trace: Trace, step: int) -> Trace:
    return replace(trace, ranks=[replace(r, stepped=r.stepped[: step + 1]) for r in trace.ranks])
