"""Trains a case with a plain loop, so that `cure --model` can treat it as a user's script.

usage: python -m ampcheck.scripts.model_script SOURCE CASE SEED STEPS
"""

import sys
from typing import cast

import paddle
import paddle.distributed as dist

from ampcheck.cases.axes import PADDLE_DTYPES
from ampcheck.cases.recipe import Recipe, RunSpec
from ampcheck.cases.support import checked_case
from ampcheck.launch import load_object
from ampcheck.models.api import Model
from ampcheck.train import calling, optimizers
from ampcheck.train.trainer import Trainer


class PlainTrainer(Trainer):
    """It records nothing, since the script's watcher does."""

    def __init__(self, spec: RunSpec, model: Model) -> None:
        super().__init__(spec, model)
        case = self.case
        self._precision = {"level": case.level, "dtype": PADDLE_DTYPES[case.dtype]}
        paddle.amp.decorate(
            self.network, self.optimizer, master_grad=case.mastergrad, **self._precision
        )
        scaler = optimizers.new_scaler(model, self.recipe, case.dtype == "fp16")
        self._scaler = dist.shard_scaler(scaler) if self.is_distributed else scaler
        self.shard_optimizer()

    def step(self, step: int) -> None:
        inputs, labels = self.to_tensors(self.batch(step))
        with paddle.amp.auto_cast(**self._precision):
            loss = calling.loss_of(self.model, self.network, inputs, labels)
        self._scaler.scale(loss * self.recipe.loss_weight(step)).backward()
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.clear_grad()

    def record_state(self, step: int) -> None:
        pass


def main(source: str, name: str, seed: str, steps: str) -> None:
    model = cast(Model, load_object(source))
    case = checked_case(name, {model.name: model.ref(source)})
    if case.ranks > 1:
        dist.init_parallel_env()
    recipe = Recipe.of(case, seed=int(seed), steps=int(steps))
    PlainTrainer(RunSpec(case, recipe, source), model).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
