"""The optimizers' other arguments, and parameters that they must treat differently."""

import numpy as np
import paddle
from adamw_formula import GRADIENTS, adamw
from paddle.optimizer import SGD, AdamW, lr

from ampcheck.contracts.bench import GRADIENT, WEIGHT, contract


def _train(bench, optimizer, weights):
    optimizer = bench.optimizer(optimizer)
    for gradient in GRADIENTS:
        bench.step(optimizer, weights, [gradient] * len(weights))
    return optimizer


@contract
def test_adamw_arguments(bench):
    """AdamW obeys a plain learning rate, its betas, its decay and amsgrad."""
    settings = [{}, {"beta2": 0.5, "amsgrad": True}, {"weight_decay": 0}]
    for options in settings:
        weight = bench.parameter()
        _train(bench, AdamW(0.25, parameters=[weight], **options), [weight])
        yield f"AdamW obeys a plain learning rate and {options}", weight, adamw(0.25, **options)


def _in_groups(bench, **own):
    """The middle group sets its own, and the last must get the optimizer's again."""
    weights = [bench.parameter() for _ in range(3)]
    groups = [{"params": [weight]} for weight in weights]
    groups[1] |= own
    _train(bench, AdamW(0.25, parameters=groups), weights)
    wanted = [adamw(0.25), adamw(0.25, **own), adamw(0.25)]
    yield f"each of AdamW's groups has its own {' and '.join(own)}", weights, wanted


@contract
def test_group_decay(bench):
    """Each of AdamW's groups has its own epsilon and decay."""
    return _in_groups(bench, epsilon=0.125, weight_decay=0.5)


@contract
def test_group_betas(bench):
    """Each of AdamW's groups has its own betas."""
    return _in_groups(bench, beta1=0.5, beta2=0.75)


@contract
def test_master_weights(bench):
    """multi_precision keeps master weights without decorate."""
    for kind, wanted in ((AdamW, adamw(1 / 1024)), (SGD, WEIGHT - sum(GRADIENTS) / 1024)):
        weight = bench.parameter(bench.half)
        optimizer = kind(1 / 1024, parameters=[weight], multi_precision=True)
        masters = _train(bench, optimizer, [weight]).state_dict().get("master_weights", {})
        yield f"{kind.__name__} obeys multi_precision", list(masters.values()), [wanted]


@contract
def test_special_parameters(bench):
    """Frozen and unused parameters stay, and their own rates count."""
    for kind, wanted in ((AdamW, adamw(0.125)), (SGD, WEIGHT - 0.125 * sum(GRADIENTS))):
        for form in ("list", "group"):
            frozen, unused = bench.parameter(trainable=False), bench.parameter()
            slow = bench.parameter(learning_rate=0.5)
            weights = [frozen, unused, slow]
            if form == "group":
                weights = [{"params": weights, "learning_rate": 0.5}]
            _train(bench, kind(0.25, parameters=weights), [frozen, slow])
            subject = f"{kind.__name__}, given a {form},"
            yield f"{subject} leaves frozen and unused parameters", [frozen, unused], [WEIGHT] * 2
            yield f"{subject} obeys a parameter's own learning rate", slow, wanted
        weight = bench.parameter()
        optimizer = bench.optimizer(kind(0.25, parameters=[weight]))
        bench.loss([weight]).backward()
        weight.stop_gradient = True
        optimizer.step()
        yield f"{kind.__name__} leaves a parameter frozen after its backward pass", weight, WEIGHT


@contract
def test_sgd_decay(bench):
    """SGD decays by the parameter's regularizer, or else by its own."""
    plain, own = bench.parameter(), bench.parameter(regularizer=paddle.regularizer.L2Decay(0.25))
    bench.step(bench.optimizer(SGD(0.25, [plain, own], weight_decay=0.5)), [plain, own])
    wanted = [WEIGHT - 0.25 * (GRADIENT + decay * WEIGHT) for decay in (0.5, 0.25)]
    yield "SGD decays by the parameter's regularizer, or else its own", [plain, own], wanted


@contract
def test_sgd_group_decay(bench):
    """Each of SGD's groups has its own decay, or else the optimizer's."""
    weights = [bench.parameter() for _ in range(3)]
    groups = [{"params": [weight]} for weight in weights]
    groups[1]["weight_decay"] = 0.25
    groups[2]["weight_decay"] = paddle.regularizer.L1Decay(0.125)
    bench.step(bench.optimizer(SGD(0.25, groups, weight_decay=0.5)), weights)
    decays = (0.5 * WEIGHT, 0.25 * WEIGHT, 0.125 * np.sign(WEIGHT))
    wanted = [WEIGHT - 0.25 * (GRADIENT + decay) for decay in decays]
    yield "each of SGD's groups has its own decay, or else the optimizer's", weights, wanted


@contract
def test_rolled_back(bench):
    """set_state_dict replaces the state of an optimizer that has moved on.

    After a spike in the loss, a checkpoint is loaded into an optimizer that has moved on.
    """
    weight = bench.parameter()
    optimizer = bench.optimizer(AdamW(0.25, parameters=[weight]))
    bench.step(optimizer, [weight], GRADIENTS[:1])
    with paddle.no_grad():
        saved_weight = weight.clone()
        saved = {name: tensor.clone() for name, tensor in optimizer.state_dict().items()}
    bench.step(optimizer, [weight], [100 * GRADIENT])
    weight.set_value(saved_weight)
    optimizer.set_state_dict(saved)
    for gradient in GRADIENTS[1:]:
        bench.step(optimizer, [weight], [gradient])
    yield "set_state_dict replaces the state of a used optimizer", weight, adamw(0.25)


@contract
def test_changed_rate(bench):
    """set_lr and set_lr_scheduler act on the next step."""
    weight = bench.parameter()
    optimizer = bench.optimizer(SGD(0.25, [weight]))
    bench.step(optimizer, [weight])
    optimizer.set_lr(0.125)
    bench.step(optimizer, [weight])
    yield "set_lr acts on the next step", weight, WEIGHT - 0.375 * GRADIENT
    optimizer.set_lr_scheduler(scheduler := lr.ExponentialDecay(0.5, 0.5))
    for _ in range(2):
        bench.step(optimizer, [weight])
        scheduler.step()
    yield "set_lr_scheduler acts on the next steps", weight, WEIGHT - 1.125 * GRADIENT


@contract
def test_declined_master_weights(bench):
    """decorate keeps master weights unless master_weight is False."""
    for keeps in (True, False):
        network = paddle.nn.ParameterList([bench.parameter()])
        optimizer = SGD(0.25, network.parameters())
        paddle.amp.decorate(network, optimizer, "O2", bench.half, master_weight=keeps)
        bench.step(bench.optimizer(optimizer), network.parameters())
        seen = ["master_weights" in optimizer.state_dict(), network[0]]
        yield f"decorate obeys master_weight={keeps}", seen, [keeps, WEIGHT - GRADIENT / 4]
