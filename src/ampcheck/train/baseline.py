"""The two runs that a case is compared with. They record no more than the checks read."""

from ampcheck.train.dygraph import DygraphTrainer
from ampcheck.train.weights import set_weights


class BaselineTrainer(DygraphTrainer):
    """Trains on its own, for the loss curve, and hands its initial weights to the case."""

    def records(self, step: int) -> bool:
        return False


class ReplayTrainer(DygraphTrainer):
    """Computes gradients at the weights that the case had at each step, and updates nothing."""

    def run(self) -> None:
        assert self.spec.replay
        steps, weights = self.spec.replay["steps"], self.spec.replay["weights"]
        self.setup.first_step = steps[0]
        for row, step in enumerate(steps):
            set_weights(self.network, {name: values[row] for name, values in weights.items()})
            self.begin(step)
            self.seen.losses.append(self.forward_backward(step))
            self.observer.after_backward()
            self.seen.stepped.append(False)
            for parameter in self.parameters.values():
                parameter.clear_gradient(False)
