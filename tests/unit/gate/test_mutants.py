import ast

import mutation_score

from ampcheck.gate.mutants import mutants_of
from ampcheck.launch import paddle_build

SOURCE = """\
LIMIT = 1 + 2
class Scaler:
    def step(self, scale=2):
        size: list[1] = "é" and scale
        if size:
            logger.info(size * 2)
            raise ValueError(size + 1)
        self.count = update(size, skip=True)
"""


def test_only_what_a_function_computes_is_mutated():
    mutants = list(mutants_of("a.py", SOURCE.encode()))
    assert [(mutant.line, mutant.edit) for mutant in mutants] == [
        (4, "\"é\" and scale -> ('é' or scale)"),
        (5, "size -> (not (size))"),
        (8, "self.count = update(size, skip=True) -> pass"),
        (8, "update(size, skip=True) -> (update(size))"),
        (8, "True -> False"),
    ]
    assert {mutant.function for mutant in mutants} == {"Scaler.step"}


def test_mutants_of_paddle_compile_and_differ():
    package = paddle_build().location
    for mutant in mutation_score.shuffled_mutants(package, ["optimizer/sgd.py"], 0):
        compile(mutant.text, mutant.path, "exec")
        assert ast.dump(ast.parse(mutant.text)) != ast.dump(ast.parse(mutant.original))
