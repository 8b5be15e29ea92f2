"""An experiment that stops its ranks is named, and the others are still judged."""

import pytest

from ampcheck.cases.case import parse_case
from ampcheck.cases.recipe import CONTRACT_MARK, Recipe, RunSpec
from ampcheck.launch import RankFailure
from ampcheck.running.contracts import train_with_contracts

CASE = parse_case("mlp-dp2-fp16-O2-contracts")
SPEC = RunSpec(CASE, Recipe.of(CASE), "")


class Launches:
    """Each launch leaves these logs, by rank, and hangs. Once they run out, it gives its spec."""

    def __init__(self, *launches):
        self.launches = list(launches)

    def fresh(self, spec, logs):
        if not self.launches:
            return spec
        logs.mkdir(exist_ok=True)
        for rank, names in enumerate(self.launches.pop(0)):
            (logs / f"rank{rank}.log").write_text("".join(f"{CONTRACT_MARK}{n}\n" for n in names))
        raise RankFailure("hung", [0], "rank 0 hung")


def test_the_experiment_of_the_rank_that_got_least_far_is_left_out(tmp_path):
    runs = Launches(["abc", "ab"], ["acd", "acd"])
    lost = train_with_contracts(runs, SPEC, tmp_path).lost_contracts
    assert lost == {"b": "rank 0 hung", "d": "rank 0 hung"}


@pytest.mark.parametrize("launches", [[["", ""]], [["a", ""]], [[name, name] for name in "abcde"]])
def test_a_failure_in_training_or_in_many_experiments_fails_the_case(launches, tmp_path):
    with pytest.raises(RankFailure):
        train_with_contracts(Launches(*launches), SPEC, tmp_path)
