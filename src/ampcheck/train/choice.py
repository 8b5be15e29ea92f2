"""Chooses the trainer class for a run."""

from typing import cast

from ampcheck.cases.recipe import RunSpec
from ampcheck.launch import load_object
from ampcheck.models.api import Model
from ampcheck.train.baseline import REFERENCES, BaselineTrainer
from ampcheck.train.checkpoint import CheckpointTrainer
from ampcheck.train.dygraph import DygraphTrainer
from ampcheck.train.trainer import Trainer


def new_trainer(spec: RunSpec) -> Trainer:
    return _trainer_type(spec)(spec, cast(Model, load_object(spec.source)))


def _trainer_type(spec: RunSpec) -> type[Trainer]:
    if spec.replay:
        return REFERENCES[type(spec.replay)]
    if spec.is_baseline:
        return CheckpointTrainer if spec.checkpoint else BaselineTrainer
    if spec.case.has("static"):
        from ampcheck.train.static import StaticTrainer

        return StaticTrainer
    if spec.case.has("fleet"):
        from ampcheck.train.fleet import FleetTrainer

        return FleetTrainer
    # These extend DygraphTrainer independently, so a run may combine them.
    bases: list[type[Trainer]] = []
    if spec.case.marks() or spec.case.has("memory"):
        from ampcheck.train.production import ProductionTrainer

        bases.append(ProductionTrainer)
    if spec.checkpoint:
        bases.append(CheckpointTrainer)
    if spec.case.schedule:
        from ampcheck.train.schedules import ScheduleTrainer

        bases.append(ScheduleTrainer)
    return type("CaseTrainer", (*bases, DygraphTrainer), {})
