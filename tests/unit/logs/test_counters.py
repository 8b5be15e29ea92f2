"""Epochs, appended runs, ranks and vanished losses, and what `compare` says when it must guess."""

import json

import pytest

from ampcheck.errors import UsageError

EPOCHS = [(1, 10, 4), (1, 20, "nan"), (2, 10, 2), (2, 20, 1)]


def lines(template, rows):
    return "".join(template.format(*row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "template",
    [
        "[Train][Epoch {}/2][Iter: {}/20] loss: {}",
        "Epoch [{}/2], Step [{}/20], Loss: {}",
        "epoch: {}, batch_id: {}, loss is: [{}]",
        "Epochs: {}/2 || Iters: {}/20 || Loss: {}",
        "Pass {}, Batch {}, loss {}",
        "第{}轮 step: {} loss: {}",
        "09/01 17:06:54 - Epoch(train) [{}][ {}/20] lr: 1e-2 loss: {}",
        "Train Epoch: {} [{}/20 (50%)]\tLoss: {}",
        "| epoch {} | {}/ 20 batches | ms/batch 12.3 | loss {}",
        "Train: {} [ {}/20 ( 4%)] Loss: {} (6.9)",
        "[{}/2][{}/20] loss: {}",
        "[{},  {}] loss: {}",
        "Epoch {}/2\n{}/20 [====] - 3s 1ms/step - loss: {} - val_loss: 9",
        "Epoch {}: 50%|██ | {}/20 [00:01<00:01, 3it/s, train_loss={}]",
        '{{"epoch": {}, "step": {}, "loss": "{}"}}',
    ],
)
def test_a_counter_that_starts_again_in_each_epoch_is_one_run(read, shown, template):
    assert shown(lines(template, EPOCHS)) == "10:4 20:nan 30:2 40:1"
    assert not read(lines(template, EPOCHS)).ambiguities


def test_epochs_in_a_table_and_under_a_pattern(shown):
    assert shown("epoch,step,loss\n" + lines("{},{},{}", EPOCHS)) == "10:4 20:nan 30:2 40:1"
    text = lines("epoch {} at {} J={}", EPOCHS)
    assert shown(text, pattern=r"at (\d+) J=(\S+)") == "10:4 20:nan 30:2 40:1"


@pytest.mark.parametrize(
    ("rows", "steps"),
    [
        ([(0, 0), (0, 5), (1, 0), (1, 5)], [0, 5, 10, 15]),
        ([(0, "0/8"), (0, "5/8"), (1, "0/8"), (3, "5/8")], [0, 5, 8, 29]),
        ([(1, "7/7"), (2, "7/7"), (3, "7/7")], [7, 14, 21]),
        ([(1, "5/99"), (1, "10/99"), (2, "10/99"), (2, "15/99")], [5, 10, 15]),
        ([(1, 1), (1, 2), (2, 1), (2, 2), (3, 1), (2, 1), (2, 2), (3, 1), (3, 2)], range(1, 7)),
        ([(1, 1), (1, 2), (2, 1), (1, 1), (1, 2), (1, 3), (2, 1)], [1, 2, 3, 4]),
    ],
    ids=["from-0", "epoch-missing", "one-a-epoch", "global", "resumed", "appended"],
)
def test_the_length_of_an_epoch(read, rows, steps):
    assert [step for step, _ in read(lines("epoch {} step {} loss 1", rows))] == list(steps)


def test_evaluation_between_epochs_is_left_out(shown):
    epoch = "Epoch {}/2\nstep 2/3 - loss: {}\nEval begin...\nstep 3/9 - loss: 9\nEval samples: 8"
    text = lines(epoch, [(1, 5), (2, 4)])
    assert shown(text) == shown(text, column="loss") == "2:5 5:4"
    assert shown("step 1 loss 5\nEval begin...\nloss: 9\nstep 2 loss 4\n") == "1:5 2:4"


@pytest.mark.parametrize(
    ("steps", "kept"),
    [
        (["1 (of 2)", "2 (of 2)", "10 (of 20)", "20 (of 20)"], [10, 20]),
        ([*range(1, 13), 10, 20], [10, 20]),
        ([1, 10, 20, 30, 20, 30, 40], [1, 10, 20, 30, 40]),
        (["10/20", "20/20", "30/40", "40/40"], [10, 20, 30, 40]),
    ],
    ids=["other-total", "other-interval", "resumed", "extended"],
)
def test_appended_runs_are_not_spliced(read, steps, kept):
    assert [step for step, _ in read(lines("step {} loss 1", zip(steps)))] == kept


@pytest.mark.parametrize("field", ["Rank: {}", "local_rank={}", "[rank {}]", "worker {}"])
def test_a_rank_in_a_field(shown, field):
    rows = [(1, 1, 6), (1, 0, 5), (2, 1, "nan"), (2, 0, 4), (4, 0, 3), (3, 1, "inf")]
    template = f"Step: {{}}, {field}, loss = {{}}"
    assert shown(lines(template, rows)) == "1:5 2:nan 3:inf 4:3"
    assert shown("".join(template.format(*row) + " " for row in rows[:4])) == "1:5 2:nan"


def test_a_nan_among_ranks_with_no_name_stays(shown):
    assert shown(lines("step {} loss {}", [(1, 5), (1, 5), (2, "nan"), (2, 4)])) == "1:5 2:nan"


@pytest.mark.parametrize(
    ("rest", "curve"),
    [
        ("iter 2 | loss scale: 1.0 | grad norm: nan | skipped iterations: 0", "1:5 2:nan"),
        ("iter 2 | aux loss: 1 | grad_norm=NaN\niter 3 | lm loss: 4", "1:5 2:nan 3:4"),
        ("iter 2 | loss scale: 8.0 | grad norm: nan | skipped iterations: 1", "1:5"),
        ("iter 1 grad norm: nan\niter 2 grad norm: nan\niter 2 | lm loss: 4", "1:5 2:4"),
    ],
)
def test_a_loss_that_vanishes_with_a_nan_norm(shown, rest, curve):
    assert shown(f"iter 1 | lm loss: 5\n{rest}\n") == curve


def test_a_loss_that_vanishes_from_rows(shown):
    assert shown("step,loss,grad_norm\n1,5,1\n2,,nan\n") == "1:5 2:nan"
    rows = [{"step": 1, "loss": 5}, {"step": 2, "grad_norm": float("nan")}]
    assert shown(json.dumps(rows)) == shown("\n".join(map(json.dumps, rows))) == "1:5 2:nan"


@pytest.mark.parametrize("name", ["iter", "total_step"])
def test_of_several_counters_the_one_that_goes_on_is_the_step(shown, name):
    rows = [(10, 10, 4), (20, 20, 3), (10, 35, 2), (20, 45, 1)]
    assert shown(lines(f"step {{}} {name} {{}} loss {{}}", rows)) == "10:4 20:3 35:2 45:1"


def test_step_names_the_counter(read, shown):
    text = lines("iter {} step {} loss 1", [(4, 1), (8, 2)])
    assert "'step' is taken as the step; --step" in read(text).notices[0]
    assert shown(text, step="ITER") == "4:1 8:1"
    assert shown("n,step,loss\n4,1,1\n", step="n") == "4:1"
    with pytest.raises(UsageError, match="no counter 'tick'"):
        read(text, step="tick")


CLEAN = lines("step {0} loss {0}", zip([1, 2, 3]))


@pytest.mark.parametrize(
    ("text", "cause", "option"),
    [
        (CLEAN * 2, "a new run or a new epoch", "--restart=run"),
        (CLEAN * 2, "a new run or a new epoch", "--restart=epoch"),
        ("step 1 loss 5\nstep 2 loss nan\n" + CLEAN, "nan at step 2 is replaced", "--restart=run"),
        (
            CLEAN + "mean loss is over\nloss: nan\n",
            "not finite on line 5",
            r"--pattern=p (.) loss (.)",
        ),
        (CLEAN + "step 4 train_loss nan\n", "not finite on line 4", "--column=loss"),
        (CLEAN + "step 4 loss: <error>\n", "'<error>' is no number", r"--pattern=p (.) loss (.)"),
        (
            lines("iter {0} step {1} loss {0}", [(n, n // 4) for n in range(12)]),
            "most lines repeat their 'step'",
            "--step=iter",
        ),
    ],
    ids=["run", "epoch", "dropped-nan", "no-step", "other-name", "unreadable", "slow-counter"],
)
def test_compare_says_what_is_ambiguous_and_what_settles_it(command, save, text, cause, option):
    log = save(text)
    status, out, err = command("compare", log, log)
    assert (status, out) == (2, "")
    assert cause in err.splitlines()[-1]
    assert option.partition("=")[0] in err.splitlines()[-1]
    assert command("compare", log, log, option)[0] == 0


def test_an_ambiguity_hides_no_failure_and_survives_options_and_folders(command, save, tmp_path):
    clean = save(CLEAN, "clean")
    assert command("compare", clean, save(CLEAN + CLEAN.replace("loss 2", "loss 9")))[0] == 1
    save(CLEAN, "launch/workerlog.0")
    save("step 1 loss 1\nstep 2 loss nan\n" + CLEAN, "launch/workerlog.1")
    status, _, err = command("compare", clean, tmp_path / "launch", "--from", 2)
    assert status == 2
    assert "workerlog.1: a loss of nan" in err


@pytest.mark.parametrize(
    "template",
    [
        '{{"planned_steps": 90, "done_steps": {1}, "loss": {2}, "percent": 1.5}}',
        '{{"n_steps": {1}, "train_loss": {2}}}',
        '{{"step": {0}, "optimizer_updates": {1}, "loss": {2}}}',
        '{{"tokens": {1}000, "tick": {1}, "loss": {2}}}',
        "{{'max_steps': 90, 'cur_steps': {1}, 'loss': {2}}}",
        "local iter: {0}/2 | overall iter: {1}/90 | loss: {2}",
        "step {0} | skipped steps: 0 | n_iter={1} | loss {2}",
        "seen_steps={1} train_loss={2}",
        "round {1} workers 8 loss {2}",
        "step {1}: loss train (latest): {2}, loss (val): 9, loss scale: 8",
        "step {1} loss [nats] = {2}",
    ],
)
def test_the_step_is_the_field_that_keeps_rising(shown, template):
    rows = [(1, 5, 4), (2, 10, "NaN"), (1, 15, 2), (2, 20, 1)]
    assert shown(lines(template, rows)) == "5:4 10:nan 15:2 20:1"


@pytest.mark.parametrize("header", ["limit,done_steps,loss", "max_steps,tick,loss"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_table_with_an_unknown_name_for_the_step(read, header, order):
    curve = read(f"{header}\n" + lines("90,{},{}", [(5, 4), (10, 3), (15, 2)][::order]))
    assert list(curve) == [(5, 4), (10, 3), (15, 2)]
    assert f"{header.split(',')[1]!r} is taken as the step" in curve.notices[-1]


@pytest.mark.parametrize("field", ["memory", "tokens", "time"])
def test_a_field_that_counts_no_steps_is_not_the_step(shown, field):
    values = [10, 13, 14, 19] if field == "memory" else [10, 20, 30, 40]
    assert shown(lines(f"{field} {{}} loss 1", zip(values))) == "1:1 2:1 3:1 4:1"


def test_a_counter_that_starts_again_late_gives_way_to_one_that_goes_on(read):
    rows = [(n % 400, n) for n in range(500)]
    assert [step for step, _ in read(lines("step {} n_iter {} loss 1", rows))] == list(range(500))


def test_a_log_agrees_with_every_second_row_of_itself(command, save):
    rows = [json.dumps({"steps_done": 10 * n, "loss": 9 - n}) + "\n" for n in range(1, 9)]
    assert command("compare", save("".join(rows)), save("".join(rows[1::2]), "half"))[0] == 0
