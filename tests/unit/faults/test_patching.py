"""On a small module of the tests' own, which has the shapes that Paddle's functions have."""

import gc
import importlib
import sys

import pytest

from ampcheck import codec
from ampcheck.errors import UsageError
from ampcheck.launch import heap
from ampcheck.patches import patching
from ampcheck.patches.patching import Edit, NotApplicable, Patch

SOURCE = '''
import contextlib

def plain(x=1):
    """return x + 1"""
    # return x + 1
    return x + 1

def wrapped():
    return max(
        "a",  # the first
        "b",
    )

@contextlib.contextmanager
def guard():
    yield 1

def factory(n):
    def inner():
        return n + 1
    def other():
        return 0
    return inner, other

made_at_import, _ = factory(10)

class Base:
    def value(self):
        return 1

class Child(Base):
    __hidden = 5

    def value(self):
        return super().value() + 1

    @property
    def size(self):
        return self._size

    @size.setter
    def size(self, size):
        self._size = size + 1
'''


@pytest.fixture
def subject(tmp_path, monkeypatch):
    (tmp_path / "subject").mkdir()
    (tmp_path / "subject" / "__init__.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("subject")
    del sys.modules["subject"]
    assert (tmp_path / "subject" / "__init__.py").read_text() == SOURCE


def patch(function, old, new, module="subject"):
    return Patch(f"{function} {old}", "", (Edit(module, function, old, new),))


def install(*patches):
    patching.install(codec.decode(codec.encode(patching.compile_patches(patches))))


def edit(*arguments):
    install(patch(*arguments))


def test_a_from_import_sees_the_edit_even_when_frozen(subject):
    plain = subject.plain
    heap.freeze()
    try:
        edit("plain", "return x + 1", "if x:\n    x *= 10\nreturn x")
    finally:
        gc.unfreeze()
    assert plain() == 10


def test_formatting_does_not_matter(subject):
    edit("wrap*", "max('a', 'b')", "'c'")
    assert subject.wrapped() == "c"


def test_lines_keep_their_installed_numbers(subject):
    edit("plain", "return x + 1", "x += 1\nx = max(\n    x,\n    1,\n)\nreturn x")
    edit("wrapped", "max('a', 'b')", "'c'")
    edit("Base.value", "return 1", "one = 1\nreturn one / 0")
    with pytest.raises(ZeroDivisionError) as raised:
        subject.Base().value()
    assert SOURCE.split("\n")[raised.traceback[-1].lineno] == "        return 1"
    assert (subject.plain(), subject.wrapped()) == (2, "c")


def test_a_decorator_stays(subject):
    edit("guard", "yield 1", "yield 2")
    with subject.guard() as value:
        assert value == 2


def test_closures_change_whenever_they_are_made(subject):
    edit("factory.inner", "n + 1", "n + 2")
    assert (subject.made_at_import(), subject.factory(20)[0]()) == (12, 22)


def test_super_private_names_and_setters_work(subject):
    edit("Child.value", "+ 1", "+ self.__hidden")
    edit("Child.size", "size + 1", "size + 2")
    child = subject.Child()
    child.size = 1
    assert (child.value(), child.size) == (6, 3)


def test_patches_add_up_and_none_applies_twice(subject):
    adding = patch("plain", "return x", "x += 100\nreturn x")
    for _ in range(2):  # as in a process that several references share
        install(adding, patch("Base.value", "1", "2"), patch("Base.value", "2", "3"))
    assert (subject.plain(), subject.Base().value()) == (102, 3)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("plain", "x - 1", ""), "occurs 0 times"),
        (("plain", "x=1", "x=2"), "occurs 0 times"),
        (("factory", "return", ""), "occurs 3 times"),
        (("gone", "x", ""), "occurs 0 times"),
        (("plain", "x", "", "subject.gone"), "no module subject.gone"),
        (("factory.inner", "n + 1", "1"), "closure"),
    ],
)
def test_a_patch_that_does_not_fit_changes_nothing(subject, arguments, reason):
    with pytest.raises(NotApplicable, match=reason):
        edit(*arguments)
    assert (subject.plain(), subject.made_at_import()) == (2, 11)


def test_a_name_that_is_given_twice_applies_once():
    assert patching.compiled(["seed-ignored"] * 2) == patching.compiled(["seed-ignored"])


def test_names_are_checked(own):
    patching.check_names(["seed-ignored", "seed-ignored"])
    with pytest.raises(UsageError, match="Did you mean seed-ignored"):
        patching.check_names(["seed-ignore"])
    with pytest.raises(NotApplicable, match="no longer applies"):
        patching.check_names([own("stale")])


EDIT = 'module = "m"\nfunction = "f"\nold = "a"\n'


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("version = 2", "version = 1"),
        ("version = 1\n[x", "not valid TOML"),
        ("version = 1\nx = 3", "Expected `object`"),
        (f'version = 1\n[x]\ntitle = "t"\n{EDIT}', "missing required field `new`"),
        (f'version = 1\n[x]\ntitle = "t"\n{EDIT}new = 0', "Expected `str`, got `int`"),
        (f'version = 1\n[x]\ntitel = "t"\n{EDIT}new = ""', "titel"),
    ],
)
def test_a_bad_file_is_named_with_its_problem(tmp_path, text, problem):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(UsageError, match=rf"mine\.toml.*{problem}"):
        patching.lookup(f"{tmp_path}/mine.toml:x")
