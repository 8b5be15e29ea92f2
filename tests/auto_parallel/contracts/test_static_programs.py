"""AMP, optimizers and clips in a program that is built with paddle.static, on one rank."""

import numpy as np
import paddle
from adamw_formula import GRADIENTS, adamw
from helpers import refusal
from paddle import nn, static
from paddle.optimizer import SGD, AdamW, lr
from programs import Weight, loss_of, new_program, run, stepped, values_of

from ampcheck.contracts.bench import GRADIENT, WEIGHT, contract
from ampcheck.record.halves import rounded
from ampcheck.record.recorder import dtype_name

_NORM = float(np.linalg.norm(GRADIENT))


@contract(on=["fp16-O1"])
def test_program_optimizers(bench):
    """Without a list of parameters, an optimizer trains the program's trainable ones."""
    attributes = [{}, {"trainable": False}, {"learning_rate": 0.5}]
    options = {"beta1": 0.5, "beta2": 0.75, "amsgrad": True}
    seen = stepped(lambda: AdamW(0.25, **options), attributes, (1, 1, 1), GRADIENTS)
    yield "AdamW trains a program", seen, [adamw(0.25, **options), WEIGHT, adamw(0.125, **options)]
    attributes[2] = {"regularizer": paddle.regularizer.L2Decay(0.25)}
    seen = stepped(lambda: SGD(0.5, weight_decay=0.5), attributes, (1, 1, 1))
    wanted = [0.75 * WEIGHT - GRADIENT / 2, WEIGHT, 0.875 * WEIGHT - GRADIENT / 2]
    yield "SGD decays by the parameter's regularizer, or else its own", seen, wanted


@contract(on=["fp16-O1"])
def test_program_selection(bench):
    """minimize trains only its `parameters`, leaves out `no_grad_set`, and follows a scheduler."""
    for argument, index in (("parameters", 0), ("no_grad_set", 1)):
        with new_program():
            layers, scheduler = [Weight(), Weight()], lr.ExponentialDecay(0.5, 0.5)
            SGD(scheduler).minimize(loss_of(layers, (1, 1)), **{argument: [layers[index].weight]})
            run([GRADIENT] * 2, scheduler)
            seen = values_of(layers)
        yield (
            f"minimize obeys {argument} and the schedule",
            seen,
            [WEIGHT - 0.75 * GRADIENT, WEIGHT],
        )
    with new_program():
        layers, optimizer = [Weight(), Weight()], SGD(0.5)
        first, (second, _) = optimizer.backward(loss_of(layers, (1, 1)))
        optimizer.apply_gradients([first, (second, None)])
        run([GRADIENT])
        seen = sorted(values_of(layers), key=lambda values: values[0])
    yield "a parameter without a gradient is left out", seen, [WEIGHT - GRADIENT / 2, WEIGHT]


@contract(on=["single"])
def test_program_clip(bench):
    """A program's global norm covers gradients of every dtype, apart from need_clip=False."""
    half, gradient = bench.half, np.array([1.0, -1.0, 1.0, 1.0])
    for dtypes in ((half, half), (half, "float32"), ("float32", "float64"), ("float64", half)):
        attributes = [*({"dtype": dtype} for dtype in dtypes), {"need_clip": False}]
        clip = nn.ClipGradByGlobalNorm(2.5)
        seen = stepped(lambda c=clip: SGD(1.0, grad_clip=c), attributes, (3, 4, 9), [gradient])
        wanted = [WEIGHT - size * gradient for size in (0.75, 1, 9)]
        yield f"the global norm covers {' and '.join(dtypes)}", seen, wanted
    for dtype in (half, "float32", "float64"):
        seen = stepped(lambda: SGD(1.0, grad_clip=clip), [{"dtype": dtype}], [5], [gradient])
        yield f"one {dtype} gradient is clipped", seen, [WEIGHT - 1.25 * gradient]
    seen = stepped(lambda: SGD(1.0, grad_clip=clip), [{"need_clip": False}], [9])
    yield "a clip with nothing to clip changes nothing", seen, [WEIGHT - 9 * GRADIENT]


@contract(on=["single"])
def test_program_casts(bench):
    """In a program, auto_cast obeys its arguments, and restores the outer ones when it ends."""
    amp, half = paddle.amp, bench.case.dtype
    with new_program():
        full = static.data("x", [2, 2], "float32")
        narrow = full.astype(bench.half)

        def dtypes():
            results = (paddle.matmul(full, full), nn.functional.relu(full), full * narrow)
            return list(map(dtype_name, results))

        seen, other = [dtypes()], "float16" if half == "bf16" else "bfloat16"
        with amp.auto_cast(level="O2", dtype=bench.half, use_promote=False):
            seen.append(dtypes())
            with amp.auto_cast(
                level="O2", dtype=bench.half, custom_black_list=["matmul", "matmul_v2"]
            ):
                seen.append(dtypes())
            with amp.auto_cast(enable=False, dtype=other):
                seen.append(dtypes())
            seen.append(dtypes())
        seen.append(dtypes())
    off, on = ["fp32"] * 3, [half] * 3
    yield "nested auto_casts act in a program", seen, [off, on, off, off, on, off]


@contract(on=["bf16-O2"], since="3.3.0")
def test_program_queries(bench):
    """AMP's queries follow auto_cast in a program."""
    with new_program():
        with paddle.amp.auto_cast(dtype=bench.half):
            seen = [paddle.amp.is_autocast_enabled(), paddle.amp.get_autocast_dtype()]
        seen.append(paddle.amp.is_autocast_enabled())
    yield "the queries follow auto_cast in a program", seen, [True, bench.half, False]


@contract(on=["single"])
def test_program_decorate(bench):
    """In a program, decorate casts at O2 only, and keeps a parameter's values and attributes."""
    rate = 2.0**-10 if bench.case.dtype == "bf16" else 2.0**-13  # too small for half to add up
    for level, master_weight in (("O1", None), ("O2", None), ("O2", False)):
        with new_program():
            attributes = [{}, {"trainable": False}, {"learning_rate": 2.0}, {}]
            model = nn.LayerList(Weight(**each) for each in attributes)
            optimizer = SGD(rate, model.parameters())
            options = {"master_weight": master_weight, "excluded_layers": [model[3]]}
            model, optimizer = paddle.amp.decorate(model, optimizer, level, bench.half, **options)
            trainable = [layer.weight.trainable for layer in model]
            optimizer.minimize(loss_of(model, (1, 1, 1, 1)))
            run([np.sign(WEIGHT)] * 32)
            dtypes, seen = [dtype_name(layer.weight) for layer in model], values_of(model)
        kept = [bench.case.dtype if level == "O2" else "fp32"] * 3 + ["fp32"]
        wanted = [WEIGHT - 32 * size * rate * np.sign(WEIGHT) for size in (1, 0, 2, 1)]
        subject = f"decorate at {level} with master_weight={master_weight}"
        yield f"{subject} gives the dtypes", dtypes, kept
        yield f"{subject} keeps trainable", trainable, [True, False, True, True]
        if master_weight is False:
            yield f"{subject} loses steps that half cannot hold", seen[0][3], WEIGHT[3]
        else:
            yield f"{subject} trains", seen, list(map(rounded, wanted, kept))


@contract(on=["bf16-O2"])
def test_program_attributes(bench):
    """A parameter that decorate casts in a program keeps its regularizer and need_clip."""
    with new_program():
        decayed = Weight(regularizer=paddle.regularizer.L2Decay(0.5), need_clip=False)
        model = nn.Sequential(nn.Sequential(decayed))
        yield "decorate returns a lone model", paddle.amp.decorate(model, level="O1") is model, True
        yield (
            "an unknown level is refused",
            refusal(paddle.amp.decorate, model, None, "O3"),
            "refused",
        )
        model = paddle.amp.decorate(model, level="O2", dtype=bench.half)
        SGD(1.0, grad_clip=nn.ClipGradByGlobalNorm(_NORM / 2)).minimize(loss_of([model]))
        run([GRADIENT])
        seen = [dtype_name(decayed.weight), *values_of([decayed])]
    yield "a cast parameter keeps its attributes", seen, [bench.case.dtype, WEIGHT / 2 - GRADIENT]


@contract(on=["fp16-O1"])
def test_program_scaler(bench):
    """In a program, a scaler skips steps that overflow, and keeps its schedule."""
    overflows = [False] * 3 + [True] * 4 + [False]
    for level in ("O1", "O2"):
        with new_program():
            model = Weight()
            optimizer = AdamW(0.25, parameters=model.parameters())
            model, optimizer = paddle.amp.decorate(model, optimizer, level, master_grad=True)
            scaler = paddle.amp.GradScaler(True, 64.0, 4.0, 0.125, 3, 2)
            with paddle.amp.auto_cast(enable=False, dtype="float16"):
                loss = loss_of([model])
            scaler.minimize(optimizer, scaled := scaler.scale(loss))
            executor, scales = static.Executor(), []
            executor.run(static.default_startup_program())
            for is_bad in overflows:
                feed = {"gradient": np.float32(GRADIENT * (1e37 if is_bad else 1))}
                plain, large = executor.run(feed=feed, fetch_list=[loss, scaled])
                scales += [] if is_bad else [(large / plain).item()]
            (weight,) = values_of([model])
        wanted = rounded(adamw(0.25, gradients=[GRADIENT] * 4), "fp16" if level == "O2" else "fp32")
        yield f"at {level}, the scale keeps its schedule", scales, [64, 64, 64, 4]
        yield f"at {level}, only the finite steps are applied", weight, wanted
