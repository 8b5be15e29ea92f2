"""What training loops do before, between and after their steps, compared with a loop in NumPy."""

import copy

import numpy as np
import paddle
import paddle.distributed as dist
from helpers import ROUNDING, near, numbers, save, shared_folder, whole
from training_loop import NAMES, RATE, SCALE, Network, in_every_style

from ampcheck.contracts.bench import contract
from ampcheck.paddle_internals.tensors import gradient_of

_FIRST = NAMES[:2]


@contract
@in_every_style
def test_loaded_weights(loop):
    """Training starts from weights that were loaded after decorate.

    Fine-tuning loads weights alone, into a network that is already decorated and sharded.
    """
    loop.network.set_state_dict(loop.loadable(7))
    yield from loop.agrees("set_state_dict loads the weights")
    loop.step()
    yield from loop.agrees("the first step starts from weights loaded after decorate")


@contract
@in_every_style
def test_loaded_checkpoint(loop):
    """Training starts from weights that were loaded in place."""
    with shared_folder() as folder:
        save({k: loop.bench.placed(v) for k, v in loop.loadable(7).items()}, folder)
        dist.load_state_dict(loop.network.state_dict(), folder)
    loop.step()
    yield from loop.agrees("the first step starts from weights loaded in place")


@contract
@in_every_style
def test_evaluation_between(loop):
    """Evaluation leaves training alone, also between micro-batches.

    It runs before the first step, between steps, and between two micro-batches.
    """

    def evaluate():
        loop.network.eval()
        with paddle.no_grad():
            output = loop.forward(numbers(0, 8, 4))
        loop.network.train()
        return output

    for _ in range(2):
        evaluate()
        loop.loss().backward()
        yield "no_grad records nothing", evaluate().stop_gradient, True
        loop.step()
    yield from loop.agrees("evaluation leaves the training alone")


@contract
@in_every_style
def test_abandoned_passes(loop):
    """A forward pass that is dropped, or that raises, leaves no trace.

    A loop drops a batch whose loss looks wrong, or whose forward pass ran out of memory.
    """
    loop.step()
    loop.forward(numbers(0, 4, 4))
    try:
        with paddle.amp.auto_cast(level="O2", dtype=loop.bench.half), paddle.no_grad():
            raise MemoryError
    except MemoryError:
        modes = [paddle.is_autocast_enabled(), paddle.is_grad_enabled()]
    yield "an exception ends auto_cast and no_grad", modes, [False, True]
    loop.step()
    yield from loop.agrees("a forward pass without a backward pass leaves no trace")


@contract
@in_every_style
def test_discarded_gradients(loop):
    """Gradients that are cleared without a step are gone."""
    for clear in (loop.optimizer.clear_grad, loop.network.clear_gradients):
        for set_to_zero in (True, False):
            loop.loss(names=()).backward()
            clear(set_to_zero)
            loop.step()
    yield from loop.agrees("gradients that are cleared without a step are gone")


@contract
@in_every_style
def test_frozen_for_a_while(loop):
    """A frozen layer stays, and goes on from its own moments."""
    loop.step()
    loop.network.second.weight.stop_gradient = True
    loop.step(names=_FIRST)
    yield from loop.agrees("a frozen layer stays")
    loop.network.second.weight.trainable = True
    loop.step()
    yield from loop.agrees("an unfrozen layer continues from its own moments")


@contract
@in_every_style
def test_thawed_later(loop):
    """A layer that is unfrozen after the first step trains.

    In gradual unfreezing, the layer has no moments and no master weight until then.
    """
    loop.network.second.weight.trainable = False
    loop.step(names=_FIRST)
    state = loop.optimizer.state_dict()
    names = [*state, *state.get("master_weights", ())]
    own = [name for name in names if name.startswith(loop.network.second.weight.name)]
    yield "a frozen layer costs no moments and no master weight", own, []
    loop.network.second.weight.stop_gradient = False
    loop.step()
    loop.step()
    yield from loop.agrees("a layer that is unfrozen after the first step trains")


@contract
@in_every_style
def test_idle_layer(loop):
    """A layer starts to train in the first step that uses it.

    Such a layer may be an expert that gets no token, or the head of another task.
    """
    loop.step(names=_FIRST, skips_second=True)
    loop.step()
    yield from loop.agrees("a layer starts to train in the first step that uses it")


@contract
@in_every_style
def test_released_gradients(loop):
    """A layer whose gradient was released does not move while it is unused."""
    loop.loss().backward()
    loop.update(set_to_zero=False)
    loop.step(names=_FIRST, skips_second=True)
    yield from loop.agrees("a layer whose gradient was released rests while it is idle")


@contract
@in_every_style
def test_rate_between_steps(loop):
    """Each step takes the rate that was set last, 0 included."""
    for rate in (RATE, 0.0, RATE / 2):
        loop.optimizer.set_lr(rate)
        loop.reference.rate = rate
        loop.step()
    loop.optimizer.set_lr_scheduler(scheduler := paddle.optimizer.lr.StepDecay(0.5, 1, 0.25))
    for rate in (0.5, 0.125):
        loop.reference.rate = rate
        yield "get_lr gives the next step's rate", loop.optimizer.get_lr(), rate
        loop.step()
        scheduler.step()
    yield from loop.agrees("each step takes the rate that was set last")


@contract
@in_every_style
def test_changing_batches(loop):
    """Batches and their number may change from step to step.

    An epoch ends with a short batch, and with fewer micro-batches than the others.
    """
    parts = loop.bench.case.dp
    for sizes in ((4, 4, 2), (1,), (3, 1)):
        for rows in sizes:
            loop.loss(rows * parts).backward()
        loop.update()
    yield from loop.agrees("batches and their number may change from step to step")


@contract
@in_every_style
def test_two_backward_passes(loop):
    """Two forward passes may share a backward pass, and the reverse."""
    (loop.loss() + loop.loss()).backward()
    loop.update()
    loss = loop.loss()
    loss.backward(retain_graph=True)
    loss.backward()
    loop.reference.gradients = {name: 2 * value for name, value in loop.reference.gradients.items()}
    loop.update()
    yield from loop.agrees("two forward passes may share a backward pass, and the reverse")


@contract
@in_every_style
def test_logged_gradients(loop):
    """Reading losses, gradients and state changes nothing.

    Logging gathers tensors, and must leave the loop's own as they were.
    """
    for _ in range(2):
        loss = loop.loss()
        whole(loss)
        loss.backward()
        for name, parameter in loop.network.named_parameters():
            wanted = loop.reference.gradients[name] * (SCALE if loop.is_scaled else 1)
            yield f"{loop.style}: a gradient can be read", whole(gradient_of(parameter)), wanted
        loop.update()
        for owner in (loop.network, loop.optimizer, loop.scaler):
            owner.state_dict()
    yield from loop.agrees("reading losses, gradients and state changes nothing")


@contract(on=["fp16"])
@in_every_style
def test_skipped_first_step(loop):
    """A step that overflows does not count, the first one included.

    Most fp16 runs begin so: the optimizer's state is made in a step that must not count.
    """
    if not loop.is_scaled:
        return
    for _ in range(2):
        (loop.loss(names=()) * np.inf).backward()
        loop.update()
        loop.step()
    yield from loop.agrees("a step that overflows does not count, the first one included")


@contract
@in_every_style
def test_moving_average(loop):
    """An average of the weights can be kept, swapped in and swapped out.

    The average is kept in fp32, and swapped in for an evaluation.
    """
    parameters = dict(loop.network.named_parameters())
    with paddle.no_grad():
        average = {name: value.astype("float32").clone() for name, value in parameters.items()}
    wanted = dict(loop.reference.weights)
    for _ in range(2):
        loop.step()
        with paddle.no_grad():
            for name, parameter in parameters.items():
                average[name] = 0.5 * average[name] + 0.5 * parameter.astype("float32")
                wanted[name] = 0.5 * wanted[name] + 0.5 * loop.reference.weights[name]
            backup = {name: value.clone() for name, value in parameters.items()}
            for name, parameter in parameters.items():
                parameter.set_value(average[name].astype(parameter.dtype))
            for name, values in loop.weights().items():
                claim = f"{loop.style}: the average is swapped in"
                yield near(claim, values, wanted[name], 2 * loop.rounding)
            loop.network.set_state_dict(backup)
    loop.step()
    yield from loop.agrees("swapping weights out and in again leaves the training alone")


@contract(on=["single", "dp2"])
@in_every_style
def test_frozen_copy(loop):
    """A deep copy keeps its weights, and leaves the original alone.

    Such a copy may be a teacher, or the reference policy of preference tuning.
    """
    if loop.style.stage == 3:  # test_copied_shards covers split parameters.
        return
    teacher, before = copy.deepcopy(loop.network), loop.weights()
    for _ in range(2):
        with paddle.no_grad():
            loop.forward(numbers(0, 4, 4), teacher)
        loop.step()
    after = list(loop.weights(teacher).values())
    yield f"{loop.style}: a deep copy keeps its weights", after, list(before.values())
    yield from loop.agrees("a deep copy leaves the original alone")


@contract
@in_every_style
def test_saved_for_inference(loop):
    """One rank serves the saved weights, and training goes on."""
    loop.step()
    state = loop.network.state_dict()
    dense = {k: dist.unshard_dtensor(v) if v.is_dist() else v for k, v in state.items()}
    served = Network()
    paddle.amp.decorate(served, None, loop.style.level, loop.bench.half)
    with shared_folder() as folder:
        paddle.save(dense, file := f"{folder}/{dist.get_rank()}.pdparams")
        served.set_state_dict(paddle.load(file))
    x = numbers(0, 4, 4)
    output = whole(served.to(dtype="float32")(paddle.to_tensor(x)))
    claim = f"{loop.style}: one rank serves the saved weights"
    yield near(claim, output, loop.reference.output(x), 4 * ROUNDING[loop.bench.case.dtype])
    loop.step()
    yield from loop.agrees("saving leaves the training alone")


@contract
@in_every_style
def test_rolled_back_run(loop):
    """A live run that loads a checkpoint goes on from there.

    After a spike, the live network and optimizer go back to a checkpoint.
    """

    def state():
        moments = loop.optimizer.state_dict()
        masters = {f"master {k}": v for k, v in moments.pop("master_weights", {}).items()}
        return {**loop.network.state_dict(), **moments, **masters}

    loop.step()
    with shared_folder() as folder:
        save(state(), folder)
        saved = copy.deepcopy(loop.reference)
        loop.step()
        dist.load_state_dict(state(), folder)
    loop.reference = saved
    loop.step()
    yield from loop.agrees("a run that is rolled back goes on from the checkpoint")


@contract
@in_every_style
def test_restored_optimizer(loop):
    """set_state_dict takes a live network and optimizer back.

    The saved state is a copy in memory.
    """

    def copied(state):
        if isinstance(state, dict):
            return {name: copied(value) for name, value in state.items()}
        clone = state.detach().clone()
        clone.name = state.name  # Moments are found by their master weight's name.
        return clone

    loop.step()
    weights, moments = copied(loop.network.state_dict()), copied(loop.optimizer.state_dict())
    saved = copy.deepcopy(loop.reference)
    loop.step()
    loop.network.set_state_dict(weights)
    loop.optimizer.set_state_dict(moments)
    loop.reference = saved
    loop.step()
    yield from loop.agrees("set_state_dict takes the weights and the moments back")


@contract
@in_every_style
def test_second_phase(loop):
    """A new optimizer starts from the weights, with no moments.

    decorate then gets a network that it has cast before.
    """
    if loop.style.stage > 1:  # Their hooks and shards belong to the first optimizer.
        return
    loop.step()
    loop.optimizer = loop.new_optimizer()
    loop.reference.weights, loop.reference.moments = loop.weights(), {}
    loop.step()
    yield from loop.agrees("a new optimizer starts from the weights, with no moments")
