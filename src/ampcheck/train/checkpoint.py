"""Training that saves Paddle's distributed checkpoints, and resumes from one in new ranks."""

import hashlib
import itertools
import pickle
import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck import codec
from ampcheck.cases.orders import CheckpointOrders
from ampcheck.cases.recipe import RunSpec
from ampcheck.launch import heartbeat
from ampcheck.models.api import Model
from ampcheck.paddle_internals.lookup import setting
from ampcheck.paddle_types import PaddleObject
from ampcheck.record.probes import Resume, ScalarState
from ampcheck.record.reading import state_of
from ampcheck.record.recorder import Recorder
from ampcheck.record.trace import RankRecord, Tensors
from ampcheck.train import checkpoint_store, state_dicts
from ampcheck.train.checkpoint_record import SavedRecord, read_record
from ampcheck.train.dygraph import DygraphTrainer

_SCALER_FIELDS = (
    *("incr_count", "decr_count", "incr_ratio", "decr_ratio"),
    *("incr_every_n_steps", "decr_every_n_nan_or_inf", "use_dynamic_loss_scaling"),
)


class CheckpointTrainer(DygraphTrainer):
    """Loads and saves checkpoints as its `CheckpointOrders` say.

    A checkpoint holds each rank's record so far, so the last launch reports the whole run.
    """

    def __init__(self, spec: RunSpec, model: Model) -> None:
        super().__init__(spec, model)
        assert isinstance(spec.checkpoint, CheckpointOrders)
        self._orders = spec.checkpoint
        self._earlier: Tensors = {}

    def run(self) -> None:
        if self._orders.load:
            self._load(Path(self._orders.load))
        for step, folder in sorted(self._orders.save.items()):
            self.run_steps(step)
            self._save(Path(folder))
        if not self._orders.stop:
            super().run()

    def finish(self) -> None:
        """Also record the final buffers: those that fp32 never changes can be judged there."""
        self.observer.record_buffers(self.recipe.steps)
        super().finish()

    def records(self, step: int) -> bool:
        return not self.spec.is_baseline and super().records(step)

    def record(self) -> RankRecord:
        record = super().record()
        return replace(record, tensors=_joined(self._earlier, record.tensors))

    def _save(self, folder: Path) -> None:
        step, record = len(self.seen.stepped), self.record()
        tensors, numbers = self._observe_state("saved")
        folder.mkdir(mode=0o700, exist_ok=True)
        # A sharded SGD's state_dict() takes a step with zero gradients. Do not record it.
        with self.observer.paused():
            contents = state_dicts.save(self, folder / "tensors")
        own = {
            **contents,
            "scaler": self.scaler.state_dict(),
            "random": _random_state(),
            "batches": step * self.case.micro_batches,
        }
        _own_file(folder, "state").write_bytes(pickle.dumps(own))
        tensors = _joined(record.tensors, tensors)
        saved = SavedRecord(record.setup, record.rank, tensors, numbers, checkpoint_store.VERSION)
        _own_file(folder, "record").write_bytes(codec.encode(saved))
        if self.case.ranks > 1:
            dist.barrier()
        if (wanted := self._orders.publish) and dist.get_rank() == 0:
            target = Path(wanted.folder, wanted.name.format(step=step))
            checkpoint_store.publish(folder, target, wanted.run, step)
            shutil.rmtree(folder)
        heartbeat()

    def _load(self, folder: Path) -> None:
        # Only ranks of this user can have written these bytes: see checkpoint_store.
        own = pickle.loads(_own_file(folder, "state").read_bytes())
        record = read_record(_own_file(folder, "record").read_bytes(), self._initial_buffers)
        paddle.seed(self.recipe.seed + 1)  # so that a random state that is not restored differs
        state_dicts.load(self, folder / "tensors", own)
        self.scaler.load_state_dict(own["scaler"])
        for _ in itertools.islice(self.loader or (), own["batches"]):
            heartbeat()
        _set_random_state(own["random"])

        self.recorder = self.observer.recorder = Recorder()
        vars(self.seen).update(vars(record.rank))
        tensors, numbers = self._observe_state("loaded")
        self._earlier = _joined(record.tensors, tensors)
        self.seen.probes.checkpoint.append(Resume(len(self.seen.stepped), record.saved, numbers))

    def _initial_buffers(self) -> Tensors:
        """Record the buffers of step 0. Call it before loading, while they are unchanged."""
        if self.spec.is_baseline:
            return {}
        self.observer.record_buffers(0)
        return self.recorder.export()

    def _observe_state(self, when: str) -> tuple[Tensors, ScalarState]:
        """Read the state from the live objects, so that what a state dict lacks is noticed."""
        recorder, step, optimizer = Recorder(), len(self.seen.stepped), self.inner_optimizer
        for name, parameter in self.parameters.items():
            if recorder.add(f"{when} weight", name, step, parameter) is not None:
                for kind, tensor in state_of(optimizer, parameter).items():
                    label = "master weight" if kind == "master" else kind
                    recorder.add(f"{when} {label}", name, step, tensor)
        for path, layer in self.partition.layers.items():
            for name, buffer in layer.named_buffers(include_sublayers=False):
                recorder.add(f"{when} buffer", f"{path}.{name}", step, buffer)
        random_state = pickle.dumps(_random_state()["paddle"])
        fields = _SCALER_FIELDS if self.scaler.is_enable() else ()
        return recorder.export(), {
            "loss scale": self.observer.scale(),
            **{f"scaler's {key}": setting(self.scaler, key) for key in fields},
            "learning rate": self.optimizer.get_lr(),
            "scheduler's step": self.schedule and self.schedule.last_epoch,
            "random state": hashlib.sha256(random_state).hexdigest()[:12],
        }


def _own_file(folder: Path, kind: str) -> Path:
    return folder / f"rank{dist.get_rank()}.{kind}"


def _random_state() -> dict[str, PaddleObject]:
    return {
        "paddle": [paddle.get_rng_state("cpu"), paddle.get_rng_state()],
        "numpy": np.random.get_state(),
        "python": random.getstate(),
    }


def _set_random_state(state: dict[str, PaddleObject]) -> None:
    of_host, of_device = state["paddle"]
    device = paddle.get_device()
    paddle.set_device("cpu")  # before 3.3, set_rng_state cannot be told the device
    paddle.set_rng_state(of_host)
    paddle.set_device(device)
    paddle.set_rng_state(of_device)
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])


def _joined(earlier: Tensors, later: Tensors) -> Tensors:
    joined: Tensors = {}
    for role, by_name in (*earlier.items(), *later.items()):
        for name, segments in by_name.items():
            joined.setdefault(role, {}).setdefault(name, []).extend(segments)
    return joined
