import json
import math

import pytest

from ampcheck.checks.verdict import Verdict
from ampcheck.errors import UsageError
from ampcheck.report.documents import to_json
from ampcheck.report.results import Run, write_results

ROWS = [{"step": 1, "loss": 2.5}, {"step": 1, "eval_loss": 9}, {"step": 2, "loss": math.nan}]
CASES = [
    Verdict(
        "llama-fp16-O1", "fail", losses=[5, math.inf], baseline_losses=[4, 3], loss_band=[1, 1]
    ),
    Verdict("llama-bf16-O2", "pass", precision="bf16-O2", losses=[2, 1], loss_scales=[8, 8]),
    Verdict("gpt-bf16-O2", "skip"),
]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document",
    [
        ROWS,
        {"log_history": [*ROWS, {"step": 2, "train_loss": 9}], "best_loss": 9},
        {"loss": [2.5, math.nan, None], "step": [1, 2, 3]},
        {"losses": [2.5, "nan"]},
        [[1.7e9, 1, 2.5], [1.7e9, 2, "NaN"]],
        {"status": 0, "data": [[1.7e9, 1, 2.5], [1.7e9, 2, math.nan]]},
        [{"_step": step, "train": {"loss": [loss]}} for step, loss in [(1, 2.5), (2, "nan")]],
    ],
)
def test_shapes_of_a_document(shown, document, indent):
    assert shown(json.dumps(document, indent=indent)) == "1:2.5 2:nan"


@pytest.mark.parametrize("indent", [None, 2])
def test_one_object_after_another(shown, indent):
    assert shown("\n".join(json.dumps(row, indent=indent) for row in ROWS)) == "1:2.5 2:nan"


def test_a_comma_left_by_an_edit(shown):
    assert shown('{"rows": [\n{"step": 1, "loss": 2,},\n{"step": 2, "loss": 1},\n]}') == "1:2 2:1"


def test_json_lines_with_tags_and_noise(shown):
    rows = [("lr", 1, 9), ("loss", 1, 5), ("loss", 2, 4)]
    lines = [json.dumps({"tag": tag, "step": step, "value": value}) for tag, step, value in rows]
    assert shown("\nwarning: slow\n".join(lines)) == "1:5 2:4"
    assert shown("\n".join(lines), column="lr") == "1:9"


def test_a_run_with_only_its_closing_row_has_no_curve(read):
    with pytest.raises(UsageError, match="no training loss"):
        read('{"log_history": [{"train_loss": 4.7, "step": 12}]}')


def test_a_document_on_one_line_may_pass_the_limit_for_lines(read, monkeypatch):
    for module in ("source", "reader", "document"):
        monkeypatch.setattr(f"ampcheck.logs.{module}.LINE_LIMIT", 61)
    losses = [1e-9 / step for step in range(1, 200)]
    rows = [{"step": step, "loss": loss} for step, loss in enumerate(losses)]
    for document in ({"log_history": rows}, [{"losses": losses, "case": "a"}]):
        assert list(read(json.dumps(document))) == list(enumerate(losses))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"log_history": [\n{"loss": 1, "step": 1},\n{"loss": 2', "line 4 is not valid JSON"),
        ('{\n"a": 1,\n"b" 2}', "line 3 is not valid JSON .Expecting :"),
        ('{"a": ' + "[" * 9999, "not valid JSON .maximum recursion"),
        ('{"cases": [' * 999, "not valid JSON .maximum recursion"),
        ('{"loss": [1, "x"]}', "'x' in 'loss' is not a number"),
        ('{"loss": [1, 2, 3], "step": [1, 2]}', "more values than there are steps"),
        ('{"format": "ampcheck-results", "version": 2}', "version=2.*Upgrade"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_document_is_explained(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


@pytest.fixture(params=["results.json", "run --json"])
def results(request, tmp_path):
    if request.param == "run --json":
        return json.dumps([to_json(case) for case in CASES])
    write_results(Run(run_id="a", cases=CASES), tmp_path)
    return (tmp_path / "results.json").read_text()


def test_own_results(shown, read, results):
    assert shown(results, case="llama-fp16-O1") == "0:5 1:inf"
    assert shown(results, case="llama-fp16-O1", column="baseline_losses") == "0:4 1:3"
    assert shown(results, case="O2_BF16_llama") == "0:2 1:1"
    assert read(results, case="llama-bf16-O2").precision == "bf16-O2"


def test_own_results_need_one_case(read, shown, results):
    with pytest.raises(UsageError, match=r"several cases.*'llama-fp16-O1'.*--case"):
        read(results)
    with pytest.raises(UsageError, match="no case 'bert'"):
        read(results, case="bert")
    with pytest.raises(UsageError, match="that case has no losses"):
        read(results, case="gpt-bf16-O2")
    assert shown(json.dumps([to_json(CASES[1])])) == "0:2 1:1"
