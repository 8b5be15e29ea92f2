"""Prepares each step of a training for the comparison between the first run and its reruns."""

import contextlib

from ampcheck.record.noise import rounding_noise
from ampcheck.scripts.networks import Networks
from ampcheck.scripts.notes import TrainingNotes
from ampcheck.scripts.orders import ScriptOrders
from ampcheck.scripts.pins import Pins
from ampcheck.scripts.weight_store import WeightStore


class ReferenceSteps:
    """One object serves all of a script's trainings, which share the disk."""

    def __init__(self, orders: ScriptOrders) -> None:
        self._orders, self._store, self.pins = orders, WeightStore(orders), Pins(orders)

    def save(self, notes: TrainingNotes, networks: Networks, steps_left: int) -> bool:
        """In the first run, save the weights if the step is to be compared, and say if it is."""
        step, store = len(notes.steps), self._store
        store.is_needed |= notes.run.dtype != "fp32"
        if step and not store.is_needed:  # the dtype is known only after the first forward pass
            return False
        is_last = steps_left <= 1 + len(notes.alternates_with)
        is_due = is_last or store.is_due(step, max(notes.compared_steps, default=-1))
        # Another training's compared step may pass through this network, at any of its steps.
        if is_due or notes.alternates_with:
            with networks.whole_tensors() as tensors:
                notes.is_disk_full = not store.save(notes.number, step, tensors)
        return is_due and not notes.is_disk_full

    def restore(
        self, notes: TrainingNotes, networks: Networks, during_step: contextlib.ExitStack
    ) -> bool:
        """In a rerun, set the first run's weights, add noise and pins, and say if to record."""
        orders, number, step = self._orders, notes.number, len(notes.steps)
        if orders.has_own_weights:
            return False
        reference = orders.references.get(number)
        with networks.whole_tensors() as tensors:
            if not reference or step not in reference.noise.steps:
                self._store.restore(number, step, tensors)
                return False
            # The pinned outputs come from the rounded weights that O1 multiplies by.
            round_to = reference.noise.dtype if reference.is_pinned and orders.forces_fp32 else None
            if not self._store.restore(number, step, tensors, round_to):
                return False
        hooks = []
        if orders.mode == "noisy":
            hooks.append(rounding_noise(networks, reference.noise, orders.seed + step, step))
        if reference.is_pinned:
            hooks.append(
                self.pins.pinning(number, step, networks.layers)
                if orders.forces_fp32
                else self.pins.saving(number, step, networks.layers, orders.disk_bytes)
            )
        for hook in reversed(hooks) if reference.noise.moves_pins else hooks:  # the last one wins
            during_step.enter_context(hook)
        return True
