"""Trains through checkpoints: a `resume` case, or a long run that must survive a kill."""

import contextlib
import hashlib
import importlib.util
import tempfile
import uuid
from dataclasses import asdict, replace
from pathlib import Path

from ampcheck import codec
from ampcheck.cases.case import Case
from ampcheck.cases.model_refs import BUILT_IN_SOURCES
from ampcheck.cases.orders import CheckpointOrders, LongRun, Publication
from ampcheck.cases.recipe import RunSpec
from ampcheck.cases.support import other_layout
from ampcheck.launch import Job, paddle_build
from ampcheck.record.trace import Trace
from ampcheck.running.runs import Runs
from ampcheck.train.checkpoint_store import BASELINES, CheckpointStore, digest

SAVES_BY_DEFAULT = 10

# Before each of these steps the loss scale has moved, and one of its counters is not at zero.
_BETWEEN_TWO_OVERFLOWS, _AFTER_GOOD_STEPS = 16, (12, 7)

_CHECKPOINT_IDS = {
    "mlp": "eb37c32e863260a7",
    "llama": "7b8a71a29cca4f42",
    "gpt": "54073c06f06ae47e",
    "resnext": "d70603fa3334cc87",
    "moe": "22368d249d550977",
    "conv3d": "86154a90545f2240",
    "qwen": "81d9cd7ad48edba8",
    "relunet": "a9d116e95edfb387",
    "hardroute": "1c9946240faac1be",
    "finetune": "4d0c320db056596b",
    "longllama": "d71932bc2f18bd43",
}
"""The ids of built-in models in stored checkpoints. A model with no entry goes by its name.

They do not depend on the models' source, so that checkpoints open in later releases. A change to
what a built-in model computes must change its id.
"""


def train_with_checkpoints(runs: Runs, spec: RunSpec, logs: Path) -> Trace:
    """Return a trace of every step, joined from all the launches that trained them."""
    # Ranks save to and load from this private folder alone, because Paddle's files are pickles.
    with tempfile.TemporaryDirectory(prefix="ampcheck-checkpoint-") as private:
        if isinstance(spec.checkpoint, LongRun):
            return _train_long_run(runs, spec, spec.checkpoint, logs, Path(private))
        return _train_resume_case(runs, spec, logs, Path(private))


def break_step(spec: RunSpec) -> int:
    """Return the step before which a `resume` case saves, and starts new ranks."""
    # After a relayout, the case's own layout must still meet a pair of overflows.
    between = spec.case.has("overflow") and not spec.case.has("relayout")
    choices = (_BETWEEN_TWO_OVERFLOWS,) * between + _AFTER_GOOD_STEPS
    steps = spec.recipe.steps
    return next((step for step in choices if step < steps), (steps + 1) // 2)


def _train_resume_case(runs: Runs, spec: RunSpec, logs: Path, private: Path) -> Trace:
    case, folder, step = spec.case, str(private / "saved"), break_step(spec)

    def train_and_save(layout: Case, step: int, name: str) -> None:
        orders = CheckpointOrders(save={step: folder}, stop=True)
        runs.records(replace(spec, case=layout, checkpoint=orders), logs / name)

    saver, earlier = case, other_layout(case) or case
    if case.has("relayout"):
        saver, earlier = earlier, saver
    if case.has("resave"):
        train_and_save(earlier, min(step, 2), "earlier-save")
    train_and_save(saver, step, "before-save")
    return runs.fresh(replace(spec, checkpoint=CheckpointOrders(load=folder)), logs)


def _train_long_run(
    runs: Runs, spec: RunSpec, request: LongRun, logs: Path, private: Path
) -> Trace:
    run, folder, steps = _identity(runs, spec), Path(request.folder), spec.recipe.steps
    label = f"the baseline {spec.case}" if spec.is_baseline else spec.case.name
    if spec.is_baseline:
        folder = _baseline_folder(folder, run)
    run |= _code_checksums(runs, spec, logs)
    store = CheckpointStore(folder, run, lambda notice: runs.notify(f"{label}: {notice}"))
    with store.held():
        orders = CheckpointOrders()
        latest = store.restore_latest(steps, private / "loaded")
        if latest:
            orders.load = str(private / "loaded")
        # A finished baseline is read more than once, even by a run that was never killed.
        if latest and not (spec.is_baseline and latest.step == steps):
            store.notify(f"resuming after {latest.step} of {steps} steps, from {latest.folder}")
        due = _save_steps(spec, request.every, latest.step if latest else 0)
        orders.save = {step: str(private / str(step)) for step in due}
        # New names, so that what an earlier attempt left at the same step stays as it is.
        pattern = f"{spec.case}-step{{step}}-{uuid.uuid4().hex[:8]}"
        orders.publish = Publication(str(folder), pattern, run)
        return runs.fresh(replace(spec, checkpoint=orders), logs)


def _baseline_folder(root: Path, run: dict[str, object]) -> Path:
    """Name the folder after the run. Older checkpoints' recipes had no "lora" field."""
    older = {key: value for key, value in run.items() if (key, value) != ("lora", False)}
    folder = root / BASELINES / digest(older)[:16]
    return folder if folder.is_dir() else root / BASELINES / digest(run)[:16]


def _save_steps(spec: RunSpec, every: int | None, done: int) -> list[int]:
    """The last step is saved too, so that a finished run can be judged again or made longer."""
    steps, skipped = spec.recipe.steps, spec.recipe.planted_overflows
    every = every or -(-steps // SAVES_BY_DEFAULT)
    # Until its first update a sharded optimizer has no state, and asking for it takes a step.
    first_update = next(step for step in range(len(skipped) + 1) if step not in skipped)
    return [step for step in [*range(every, steps, every), steps] if step > max(done, first_update)]


def _identity(runs: Runs, spec: RunSpec) -> dict[str, object]:
    """Return everything that decides a run's numbers. The number of steps is left out."""
    recipe = asdict(spec.recipe)
    del recipe["steps"]
    recipe["tokens"] = recipe["tokens"] and recipe["tokens"]["digest"]  # not the cache's path
    return {
        "case": spec.case.name,
        **recipe,
        "patches": spec.patches,
        "paddle": paddle_build().version,
        "device": runs.launcher.device,
        "model": _source_checksum(spec.source),
        "weights": _short_checksum(codec.encode(spec.weights)),
        "clip_norm": spec.clip_norm,
    }


def _code_checksums(runs: Runs, spec: RunSpec, logs: Path) -> dict[str, str]:
    """Return checksums of the code that the model imports, found by training one step."""
    recipe = replace(spec.recipe, steps=1)
    trial = RunSpec(Case(spec.case.model), recipe, spec.source, is_baseline=True)
    job = Job("ampcheck.train.imports:checksums", trial, 1, logs / "imports")
    (by_package,) = codec.convert(runs.launcher.run(job), list[dict[str, str]])
    return {f"import {name}": checksum for name, checksum in by_package.items()}


def _source_checksum(source: str) -> str:
    """Return a checksum of the file that defines the model, and of the model's name in it."""
    if model := BUILT_IN_SOURCES.get(source):
        return _CHECKPOINT_IDS.get(model, model)
    place, _, name = source.rpartition(":")
    with contextlib.suppress(ImportError, ValueError, OSError):
        if not place.endswith(".py") and (module := importlib.util.find_spec(place)):
            place = module.origin or place
        return _short_checksum(name.encode() + Path(place).read_bytes())
    return source


def _short_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
