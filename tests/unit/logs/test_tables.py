import pytest

from ampcheck.errors import UsageError


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nStep ; Loss ;\n1 ; 2,5 ;\n;;\n2 ; 1,5 ;\n",
        'step,loss\n1,"2,5"\n2,"1,5"\n',
        "| step | loss |\n|---|---|\n| 1 | 2.5 |\n| 2 | 1.5 |\n",
        "Step  Training Loss  Validation Loss\n1     2.5     9\n2     1.5     9\n",
        "# step loss\n1.0e+00 2.5\n2.0e+00 1.5\n",
        "run,metrics\nstep,loss (nats)\n-,nats\n1.0,2.5\n\n2.0,1.5\nTotal,4\n",
        'note,step,loss\n"two\nlines",1,2.5\n,2,1.5\nTotal,3,4\n',
        "step,loss\n1,2.5\nloss,step\n1.5,2\n",
        "step,eval_loss,trainLoss,loss_scale\n1,,2.5,8\n1,9,,8\n2,,1.5,8\n",
        "step,split,loss\n1,train,2.5\n1,val,9\n2,train,1.5\n",
        "step,value,loss\n1,9,2.5\n2,9,1.5\n",
        "step,rank,loss\n1,0,2.5\n2,0,1.5\n1,1,2.6\n",
        "Step,train/global_step,train/loss\n0,1,2.5\n5,2,1.5\n",
        "id,tag,value\n1,train/lr,9\n1,train/loss,2.5\n1,eval/loss,9\n2,train/loss,1.5\n",
        "time,step,loss\n2025-03-02 10:00:00,1,2.5\n2025-03-02 10:00:01,2,1.5\n",
        "time\tstep\tloss\n10:00:00\t1\t2.5\n10:00:01\t2\t1.5\n",
        "step,loss\n1,2.5\n,7\n2,1.5\n3",
        "loss\n2,5\n1,5\n",
        "lr,loss\n9,2.5\n9,1.5\n",
    ],
)
def test_shapes_of_a_table(shown, text):
    assert shown(text) == "1:2.5 2:1.5"


@pytest.mark.parametrize(
    ("row", "curve"),
    [
        ("1,000;2.5", "1000:2.5"),
        ("1.000;2,5", "1000:2.5"),
        ("1.000;2.5", "1:2.5"),
        ("1 000;1.234,5", "1000:1234.5"),
    ],
)
def test_the_decimal_mark_tells_how_to_read_a_step(shown, row, curve):
    assert shown(f"step;loss\n{row}\n") == curve


def test_thousands_points_in_a_counter_with_an_unknown_name(shown):
    assert shown("done_steps;loss\n500;4,5\n1.000;3\n1.500;2,5\n") == "500:4.5 1000:3 1500:2.5"


def test_rows_sorted_newest_first(shown):
    assert shown("step,loss\n3,1\n2,2\n1,3\n") == "1:3 2:2 3:1"


def test_an_empty_cell_gets_a_notice(read):
    curve = read("step,loss\n1,n/a\n2,\n3,1\n")
    assert list(curve) == [(3, 1)]
    assert curve.notices == ["line 2: a step with no loss is left out (1 more like this)"]


@pytest.mark.parametrize("column", ["test-b", "test-b - train/loss", "TEST B - Train Loss"])
def test_several_runs_need_a_choice(shown, column):
    ends = ("_step", "train/loss", "train/loss__MIN", "train/loss__MAX")
    names = [f"{run} - {end}" for run in ("a", "test-b") for end in ends]
    wide = f"Step,{','.join(names)}\n1,1,5,0,9,1,4,0,9\n"
    long = "run,tag,step,value\na,train/loss,1,5\ntest-b,train/loss,1,4\n"
    for text in (wide, long):
        assert shown(text, column=column) == "1:4"
        with pytest.raises(UsageError, match=r"'a - train/loss', 'test-b - train/loss'\. Choose"):
            shown(text)


@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
def test_a_column_in_another_script(shown, encoding):
    assert shown("step,损失,lr\n1,2,3\n".encode(encoding), column="损失") == "1:2"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step,loss\n1,2,5\n", "line 2 has 3 fields under a header of 2.*Decimal commas"),
        ("step lr loss\n1 9 2\n2 9 2\n3 2\n", "line 4 has 2 fields"),
        ("step;loss\n1;1,234\n2;987.5\n", "mix commas and points .'1,234' on line 2"),
        ("step,loss\n1,#DIV/0!\n", "line 2: the loss '#DIV/0!' is not a number"),
        ("step,loss\n1.5,2\n", "line 2: the step '1.5' is not a whole number"),
        ("step,loss\n1e30,2\n", "not a whole number"),
        ('step,loss\n1,2\n2,"3\n3,4\n', "stray quote"),
        ("step,loss\n", "a header and no row"),
        ("step,loss,aux_loss\n1,,3\n", "'loss' has no values"),
        ("step,train_loss,train_runtime\n9,4.7,12\n", "no training loss"),
        ("1,2.5\n2,1.5\n", "no header row"),
        ("step,cost\n1,2.5\n", "The names in it are 'step', 'cost'"),
        ("id,tag,value\n1,eval/loss,2.5\n", "no training loss found.*'eval/loss'"),
        ("step," + ",".join(f"r{n} - loss" for n in range(99)) + "\n1" + ",2" * 99, "several"),
    ],
    ids=lambda value: value[:24],
)
def test_an_unclear_table_is_explained(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)
