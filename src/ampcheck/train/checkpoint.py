"""Training that saves with Paddle's distributed checkpoint, and goes on from one in new ranks.

`RunSpec.checkpoint` holds its orders:

load: the folder to go on from, if any
save: for each step before which to save, the folder
stop: present if these ranks end after their last save
publish: for a long run, the user's "folder" to move each save to, its "name" there, and the "run"
"""

import hashlib
import pickle
import random
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck import codec, paddle_internals
from ampcheck.cases.recipe import LR_DECAY, RunSpec
from ampcheck.launch import heartbeat
from ampcheck.models.api import Model
from ampcheck.record.probes import Resume
from ampcheck.record.reading import state_of
from ampcheck.record.recorder import Recorder
from ampcheck.record.trace import RankTrace
from ampcheck.train import checkpoint_store, state_dicts
from ampcheck.train.dygraph import DygraphTrainer

_SCALER_FIELDS = (
    *("incr_count", "decr_count", "incr_ratio", "decr_ratio"),
    *("incr_every_n_steps", "decr_every_n_nan_or_inf", "use_dynamic_loss_scaling"),
)
_Tensors = dict[str, dict[str, list[dict[str, Any]]]]


class CheckpointTrainer(DygraphTrainer):
    """A checkpoint holds each rank's record so far, so the last ranks report the whole run."""

    def __init__(self, spec: RunSpec, model: Model) -> None:
        super().__init__(spec, model)
        self._earlier: _Tensors = {}

    def run(self) -> None:
        orders = self.spec.checkpoint
        if orders.get("load"):
            self._load(Path(orders["load"]))
        for step, folder in sorted(orders.get("save", {}).items()):
            self.run_steps(step)
            self._save(Path(folder))
        if "stop" not in orders:
            super().run()

    def finish(self) -> None:
        """Buffers that fp32 leaves alone can be judged at any step, so the last is recorded too."""
        self.observer.record_buffers(self.recipe.steps)
        super().finish()

    def records(self, step: int) -> bool:
        return not self.spec.is_baseline and super().records(step)

    def record(self) -> dict[str, Any]:
        record = super().record()
        return {**record, "tensors": _joined(self._earlier, record["tensors"])}

    def _save(self, folder: Path) -> None:
        step, record = len(self.seen.stepped), self.record()
        tensors, numbers = self._observe_state("saved")
        folder.mkdir(mode=0o700, exist_ok=True)
        # A sharded SGD's state_dict() steps with gradients of zero, which are no step's.
        with self.observer.paused():
            contents = state_dicts.save(self, folder / "tensors")
        own = {
            **contents,
            "scaler": self.scaler.state_dict(),
            "random": _random_state(),
            "batches": step * self.case.micro_batches,
        }
        _own_file(folder, "state").write_bytes(pickle.dumps(own))
        record = {**record, "tensors": _joined(record["tensors"], tensors), "saved": numbers}
        _own_file(folder, "record").write_bytes(codec.encode(record))
        if self.case.ranks > 1:
            dist.barrier()
        if (wanted := self.spec.checkpoint.get("publish")) and dist.get_rank() == 0:
            target = Path(wanted["folder"], wanted["name"].format(step=step))
            checkpoint_store.publish(folder, target, wanted["run"], step)
            shutil.rmtree(folder)
        heartbeat()

    def _load(self, folder: Path) -> None:
        # Only ranks of this user can have written these bytes: see checkpoint_store.
        own = pickle.loads(_own_file(folder, "state").read_bytes())
        record = codec.decode(_own_file(folder, "record").read_bytes())
        if "buffer" not in record["tensors"] and not self.spec.is_baseline:
            # Older records hold none. Nothing is loaded yet, so they are as training began.
            self.record_state(0)
            record["tensors"]["buffer"] = self.recorder.export().get("buffer", {})
        paddle.seed(self.recipe.seed + 1)  # or a run that draws nothing would match by itself
        state_dicts.load(self, folder / "tensors", own)
        self.scaler.load_state_dict(own["scaler"])
        for _ in range(own["batches"] if self.loader else 0):
            self.loader.next()  # type: ignore[union-attr]
            heartbeat()
        _set_random_state(own["random"])

        self.recorder = self.observer.recorder = Recorder()
        vars(self.seen).update(vars(codec.convert(record["rank"], RankTrace)))
        for step in range(len(self.seen.stepped)):  # older records hold no rates
            self.seen.rates.setdefault(step, [self.setup.learning_rate / (1 + LR_DECAY * step)])
        tensors, numbers = self._observe_state("loaded")
        self._earlier = _joined(record["tensors"], tensors)
        self.seen.probes.checkpoint.append(Resume(len(self.seen.stepped), record["saved"], numbers))

    def _observe_state(self, when: str) -> tuple[_Tensors, dict[str, Any]]:
        """Read from the objects themselves: a state dict that leaves something out must show."""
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
            **{f"scaler's {key}": paddle_internals.setting(self.scaler, key) for key in fields},
            "learning rate": self.optimizer.get_lr(),
            "scheduler's step": self.schedule and self.schedule.last_epoch,
            "random state": hashlib.sha256(random_state).hexdigest()[:12],
        }


def _own_file(folder: Path, kind: str) -> Path:
    return folder / f"rank{dist.get_rank()}.{kind}"


def _random_state() -> dict[str, Any]:
    return {
        "paddle": [paddle.get_rng_state("cpu"), paddle.get_rng_state()],
        "numpy": np.random.get_state(),
        "python": random.getstate(),
    }


def _set_random_state(state: dict[str, Any]) -> None:
    of_host, of_device = state["paddle"]
    device = paddle.get_device()
    paddle.set_device("cpu")  # before 3.3, set_rng_state cannot be told the device
    paddle.set_rng_state(of_host)
    paddle.set_device(device)
    paddle.set_rng_state(of_device)
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])


def _joined(earlier: _Tensors, later: _Tensors) -> _Tensors:
    joined: _Tensors = {}
    for role, by_name in (*earlier.items(), *later.items()):
        for name, segments in by_name.items():
            joined.setdefault(role, {}).setdefault(name, []).extend(segments)
    return joined
