import pytest

from ampcheck.errors import UsageError

TENSOR = "Tensor(shape=[], dtype=float32, place=Place(gpu:0), stop_gradient=False"


@pytest.mark.parametrize(
    "line",
    [
        "{'loss': 2.5, 'learning_rate': 3e-05, 'global_step': 7, 'epoch': 0.1}",
        "global step 7, epoch: 0, batch: 3, loss: 2.5, speed: 1.2 step/s",
        "step 7/100 - loss: 2.5 - 12ms/step",
        "iter 7: loss 2.5, time 31ms",
        "Epoch [1/3], Step [7/100], Loss: 2.5",
        "epoch: 0, batch_id: 7, loss is: [2.5]",
        "Epoch 1 | iter 56 step 7 | loss train: 2.5, val: n/a",
        "micro step 56, step 7, loss 2.5",
        "epoch 002: 3 / 4 loss=2.5, num_updates=7",
        "[07/15 10:26:35] INFO: Epoch: [1] [ 7/87] loss_xy: 1 loss: 2.5",
        "loss: 2.5  [    7/600]",
        "7 loss 2.5",
        f"step 7 loss {TENSOR},\n       2.50000000) lr 0.1",
        f"loss {TENSOR.replace('[]', '[1]')},\n       [2.5]) step 7",
        f"[rank0]: step 7 loss {TENSOR},\n[rank0]:       2.5)",
        f"step 7 lr {TENSOR},\n  0.1) loss {TENSOR}, mesh=[0], GlobalDenseTensor=\n2.5)",
        "step=7,loss=2.5,lr=1",
        "step 7: val loss 9.0, train loss 2.5",
        "time per step: 3 | step: 7 | aux_loss: 1 | loss: 2.5 | loss_scale: 8",
        "INFO loss: tensor(2.5, device='cuda:0') step: 7",
        "step\N{FULLWIDTH COLON}7 loss\N{FULLWIDTH COLON}2.5",
        "\0\0\0step: 7 loss: 2.5",
        'step 7 {"loss": 2.5}',
        'start\nINFO {"step": 7, "metrics": {"loss": 2.5}}',
        '{"log": "step: 7 loss: 2.5"}\n' * 2,
        '{\n  "model_type": "llama", "sizes": [1, 2]\n}\nstep: 7 loss: 2.5',
        "using loss function\nrank 0 ready\nstep: 7 loss: 2.5\nbye",
        "step,lr\n1,0.1\nstep: 7 loss: 2.5",
    ],
)
def test_ways_to_print_a_loss(shown, line):
    assert shown(line) == "7:2.5"


@pytest.mark.parametrize(
    "line",
    [
        "eval_loss: 9.9, global_step: 8",
        "[titan] validate step:  8  loss:  9.9",
        "[eval] step 8, loss: 9.9",
        "Epoch(val) [1][8/9] loss: 9.9",
        "Test: [ 8/48] Time: 1.2 Loss: 9.9",
        "validation loss at iteration 8 | lm loss value: 9.9 | lm loss PPL: 2.0E+04 |",
        "train_runtime: 12.3, train_loss: 9.9, global_step: 8",
        "scale_loss: 1024.0, global_step: 8",
        "step 8 | loss scale: 4096.0",
    ],
)
def test_other_losses_are_not_the_loss(shown, line):
    assert shown(f"step: 7 loss: 2.5\n{line}\n") == "7:2.5"
    with pytest.raises(UsageError, match=r"no training loss found.*--column.*--pattern"):
        shown(line)


@pytest.mark.parametrize(
    ("text", "loss"),
    [
        ("-nan", "nan"),
        ("Infinity", "inf"),
        ("1.#QNAN", "nan"),
        ("-1.#INF", "-inf"),
        ("1,234.5", "1234.5"),
    ],
)
def test_spellings_of_a_value(shown, text, loss):
    assert shown(f"step: 1,000 loss: {text}, lr: 1") == f"1000:{loss}"


def test_later_lines_win_and_a_notice_says_so(read):
    curve = read("".join(f"step {s} loss {n}\n" for n, s in enumerate([1, 2, 3, 4, 2, 3, 3, 2])))
    assert list(curve) == [(1, 0), (2, 7)]
    assert curve.notices[:2] == [
        "line 5: steps go back from 4 to 2; the later lines win from there (1 more like this)",
        "line 7: step 3 comes again, with 6.0 after 5.0; the later line wins",
    ]


def ranks(*rows):
    return "".join(f"[rank{rank}]: step: {step} loss: {loss}\n" for rank, step, loss in rows)


def test_a_rank_that_lags_is_not_a_restart(read):
    curve = read(ranks((0, 1, 5), (0, 3, 4), (0, 4, 3), (1, 1, 5), (1, 2, 7), (1, 3, 4)))
    assert (list(curve), curve.notices) == ([(1, 5), (3, 4), (4, 3)], [])


def test_a_restart_of_several_ranks_is_one(shown):
    first = ranks((0, 1, 9), (1, 1, 9), (0, 2, 8), (1, 2, 8), (0, 3, 7), (1, 3, 7))
    assert shown(first + ranks((1, 1, 5), (1, 2, 4), (0, 1, 5))) == "1:5 2:4"


def test_the_lowest_rank_wins_unless_another_is_not_finite(shown, read):
    text = ranks((1, 1, 6), (0, 1, 5), (0, 2, 4), (1, 2, "nan"), (1, 3, "nan"), (0, 3, 3))
    assert shown(text) == "1:5 2:nan 3:nan"
    assert "the ranks' losses differ at step 1" in read(text).notices[0]


def test_early_pipeline_stages_are_left_out(shown):
    assert (
        shown(ranks((0, 1, "-1.0000"), (1, 1, 5), (1, 2, -1.5), (0, 2, "-1.0000"))) == "1:5 2:-1.5"
    )


def test_a_nan_that_megatron_only_counts(shown):
    line = "iteration 2/ 9 | number of skipped iterations: 1 | number of nan iterations: {} |\n"
    first = "iteration 1/ 9 | lm loss: 5.0E+00 |\n"
    assert shown(first + line.format(0)) == "1:5"
    assert shown(first + line.format(1)) == "1:5 2:nan"


def test_two_records_on_one_line(shown):
    assert shown("step: 1 loss: 5 step: 2 loss: 4\n") == "1:5 2:4"


@pytest.mark.parametrize(
    "text",
    [
        "loss: 5, global_step: 8\nloss: 4, global_step: 9\nloss: 3, global_step: 1",
        '{"step": 8, "loss": 5}\n{"step": 9, "loss": 4}\n{"step": 10, "loss": 3.',
    ],
)
def test_a_last_line_cut_by_a_kill_is_left_out(read, text):
    curve = read(text)
    assert list(curve) == [(8, 5), (9, 4)]
    assert curve.notices == ["line 3 is cut short, and is left out"]


def bar(step):
    return f"\r 10%|█   | {step}/100 [00:01<00:09,  1.10it/s]"


def test_steps_come_from_a_progress_bar_that_keeps_up(shown):
    first, second = "\r   \r{'loss': 5.0}\n", "{'loss': '4.0'}\n"
    assert shown(bar(9) + bar(10) + first + bar(10) + bar(20) + second) == "10:5 20:4"
    assert shown(bar(10) + bar(20) + first + second) == "1:5 2:4"
    assert shown("".join(f"{bar(n)[:-1]}, loss={9 - n}]" for n in (4, 4, 5))) == "4:5 5:4"


def test_counted_steps_go_back_with_the_epoch(shown, read):
    rows = [(9, 0.1), (8, 0.2), (7, 0.3), (5, 0.2), (4, 0.3), (3, 0.4)]
    text = "".join(f"{{'loss': {loss}, 'epoch': {epoch}}}\n" for loss, epoch in rows)
    assert shown(text) == "1:9 2:5 3:4 4:3"
    assert "counted from 1" in read(text).notices[-1]


def test_column_chooses_a_key(read, formats):
    megatron, paddlenlp = (
        (formats / name).read_bytes() for name in ("megatron.log", "paddlenlp.log")
    )
    assert {loss for _, loss in read(megatron, column="SOP loss")} == {0.69}
    assert list(read(paddlenlp, column="eval_loss")) == [(6, 9.99)]
    assert list(read("step 3 total cost=2 my_cost=9", column="cost")) == [(3, 2)]


def test_unsure_names_are_announced_or_refused(read):
    assert "'mlm_loss' is taken as the loss" in read("step 1 mlm_loss: 2").notices[0]
    with pytest.raises(UsageError, match="could be the loss: 'mlm_loss', 'nsp_loss'"):
        read("step 1 mlm_loss: 2 nsp_loss: 1")


@pytest.mark.parametrize(
    ("pattern", "curve"),
    [
        (r"^at (?P<step>\d+) j=(?P<loss>\S+)", "10:2.5 20:nan"),
        (r"at (?<step>\d+) J=(?<loss>\S+)", "10:2.5 20:nan"),
        (r"at (\d+) J=(\S+)", "10:2.5 20:nan"),
        (r"J=(\S+)", "1:2.5 2:nan"),
    ],
)
def test_pattern(shown, pattern, curve):
    assert shown("at 10 J=2.5, ok\nnoise\n10:00:00 at 20 J=nan\n", pattern=pattern) == curve


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"pattern": "("}, "not a regular expression"),
        ({"pattern": "J"}, "needs a group named loss"),
        ({"pattern": r"K=(\S+)"}, "finds no loss on any line"),
        ({"pattern": r"(J)="}, "line 1: the loss 'J' is not a number"),
        ({"pattern": r"J=(\S+)", "column": "J"}, "Give one of them"),
        ({"column": "K"}, "no values named 'K'"),
    ],
)
def test_a_bad_selection_is_explained(read, selection, message):
    with pytest.raises(UsageError, match=message):
        read("at 10 J=2.5\n", **selection)
