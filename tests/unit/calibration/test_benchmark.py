import json

import benchmark
import pytest

from ampcheck.errors import SetupError


def test_the_ratios_follow_from_the_three_times(capsys):
    assert benchmark.main(["mlp-dp2-fp32", "--repeats=1", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    (row,) = figures["cases"]
    assert figures["speedup"] == row["launch"] / row["default"]
    assert figures["over_floor"] == row["default"] / row["floor"]
    assert figures["bare_speedup"] == row["launch"] / row["bare"]
    assert sum(row["time"].values()) == pytest.approx(row["default"])
    del figures["version"]
    figures["cases"] = [benchmark.CaseTimes(**row)]
    assert "mlp-dp2-fp32" in str(benchmark.Figures(**figures))


def test_a_wrong_name_is_refused(capsys):
    assert benchmark.main(["lama-dp2"]) == 2
    assert "Did you mean llama-dp2-fp32?" in capsys.readouterr().err


def test_a_command_that_fails_is_not_timed():
    with pytest.raises(SetupError, match=r"(?s)its time would mean nothing.*Did you mean"):
        benchmark.timed(["ampcheck", "run", "lama-dp2"])
