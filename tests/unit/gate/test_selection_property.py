"""On random programs and edits: every test that behaves differently on the head was selected."""

import itertools
import random
import textwrap

from ampcheck.checks.verdict import Verdict
from ampcheck.gate import reach
from ampcheck.gate.records import Record
from ampcheck.gate.selection import select
from ampcheck.launch import lines

FILE = "/paddle/a.py"
MODULE = """\
import math
a = b = c = 1
def doubled(function):
    return lambda *given: 2 * function(*given)
def helper(x, scale=2):
{0}
    return x * scale
def on_import(x):
    return x + 1
LIMIT = on_import(2)
class Scaler:
    factor = 3
    def step(self, x):
{1}
        return x + self.factor
def first(x):
    def inner():
{2}
        return b
{3}
    return x, a, b, inner(), (lambda: c)()
def second(x):
{4}
    return x, c, Scaler().step(x)
"""
DEPTHS = (1, 2, 2, 1, 1)
WITHOUT_BYTECODE = ["global a", "global b", "global c", "nonlocal b", "c: int", "'text'", "..."]
BINDINGS = ["a = 5", "b = x", "del c", "import math as a", "def c(): pass", "class b: pass"]
OTHERS = ["pass", "x += 1", "x = helper(x)", "return 7", "yield", "log(a)", "log(\n  c)", "1 / x"]
STATEMENTS = [*WITHOUT_BYTECODE, *BINDINGS, *OTHERS, "[b := 2 for _ in 'x']", "@doubled"]
BLOCKS = [
    "if x > LIMIT:\n{}",
    "if x == 99:\n{}",
    "if x % 2:\n{}\nelse:\n{}",
    "if False:\n{}",
    "for _ in range(x % 3):\n{}",
    "try:\n{}\nexcept ZeroDivisionError as c:\n{}",
    "try:\n{}\nfinally:\n{}",
    "match x:\n    case 1:\n        pass\n    case a:\n        pass",
    "def unused():\n{}",
]
TESTS = list(itertools.product(("first", "second", "helper"), (0, 1, 5)))


def block(rng, depth, nesting=2):
    parts = []
    for _ in range(rng.randint(1, 2)):
        is_simple = not nesting or rng.random() < 0.5
        inner = [block(rng, 1, nesting - 1) for _ in range(0 if is_simple else 2)]
        parts.append(rng.choice(STATEMENTS[:-1] if is_simple else BLOCKS).format(*inner))
    return textwrap.indent("\n".join(parts), "    " * depth)


def edited(rng, text):
    rows = text.splitlines()
    at = rng.randrange(len(rows))
    indent = rows[at][: -len(rows[at].lstrip())]
    added = textwrap.indent(rng.choice([rng.choice(STATEMENTS), block(rng, 0, 1)]), indent)
    retyped = rows[at].translate(str.maketrans("123ab", "234bc"))
    rows[at : at + 1] = rng.choice(
        [[], [added], [added, rows[at]], [rows[at], added], [retyped], [rows[at]] * 2]
    )
    return "\n".join(rows) + "\n"


def compiled(text):
    try:
        return compile(text, FILE, "exec")
    except SyntaxError:
        return None


def behaviour(code, test):
    """What the test returns or raises, what it logs, and the globals that it leaves."""
    logged = []
    module = {"log": logged.append}
    try:
        with lines.recording_import():
            exec(code, module)
        with lines.recording_job():
            result = module[test[0]](test[1])
    except Exception as error:
        result = type(error).__name__
    return plain([result, *logged, *map(module.get, "abc")])


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if isinstance(value, int | str) else type(value).__name__


def mapped(code, folder, monkeypatch):
    known = {}
    with monkeypatch.context() as patch:
        patch.setenv(lines.PACKAGE, "/paddle")
        patch.setenv(lines.OF_IMPORTS, str(folder / "import"))
        for test in TESTS:
            patch.setenv(lines.OF_JOBS, str(file := folder / repr(test)))
            behaviour(code, test)
            known[repr(test)] = Record(repr(test), [Verdict("", "pass")], lines.read_lines(file), 1)
    return known, lines.read_lines(folder / "import")


def test_every_test_that_behaves_differently_is_selected(tmp_path, monkeypatch):
    rng, differing, spared = random.Random(3), 0, 0
    programs = (MODULE.format(*(block(rng, depth) for depth in DEPTHS)) for _ in itertools.count())
    for number, old in enumerate(itertools.islice(filter(compiled, programs), 25)):
        (folder := tmp_path / str(number)).mkdir()
        known, imported = mapped(base := compiled(old), folder, monkeypatch)
        before = {test: behaviour(base, test) for test in TESTS}
        for new in (edited(rng, old) for _ in range(30)):
            if head := compiled(new):
                changed = {repr(test) for test in TESTS if behaviour(head, test) != before[test]}
                regions = reach.changed_regions("a.py", old.encode(), new.encode())
                selected = set(select(regions, known, imported).tests)
                assert changed <= selected, f"{old}\nbecame\n\n{new}"
                differing, spared = differing + bool(changed), spared + (len(selected) < len(TESTS))
    assert differing > 100, "too few edits changed anything"
    assert spared > 100, "selecting every test would prove nothing"
