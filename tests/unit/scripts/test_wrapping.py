"""Whose error it is when a wrapped function raises."""

import contextlib
import json
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

from ampcheck.errors import SetupError
from ampcheck.launch.rank import describe_error
from ampcheck.scripts.orders import OWN_CRASH
from ampcheck.scripts.wrapping import users_line, wrapped


def ours(body):
    """A replacement whose frames belong to ampcheck."""
    names = {"__name__": "ampcheck.scripts.watcher", "json": json, "SetupError": SetupError}
    exec(compile(f"def see(call, text):\n    {body}", "watcher.py", "exec"), names)
    return names["see"]


@pytest.mark.parametrize("body", ["return {}[text]", "return json.loads(text)"])
def test_our_error_keeps_our_frame_and_no_script_swallows_it(body):
    inner = wrapped(ours(body), json.loads)
    outer = wrapped(ours("return call(text)"), inner)
    with pytest.raises(BaseException, match="Error") as caught, contextlib.suppress(Exception):
        outer("{")
    described = describe_error(caught.value)
    assert described["name"] == OWN_CRASH
    assert 'File "watcher.py", line 2, in see' in described["traceback"]


def test_the_wrapped_functions_error_reaches_the_script_unchanged():
    with pytest.raises(json.JSONDecodeError):
        wrapped(ours("return call(text)"), json.loads)("{")


def test_an_error_in_the_scripts_callback_is_the_scripts():
    with pytest.raises(ZeroDivisionError):
        wrapped(ours("return text()"), json.loads)(lambda: 1 / 0)


def test_wrong_arguments_get_the_wrapped_functions_own_message():
    with pytest.raises(TypeError, match=r"loads\(\) missing"):
        wrapped(ours("return call(text)"), json.loads)()


def test_a_setup_error_stays_one():
    with pytest.raises(SetupError):
        wrapped(ours("raise SetupError(text)"), json.loads)("a name has gone")


def test_a_script_that_is_an_installed_package_still_has_a_line():
    names = {"__name__": "trainer.loop", "users_line": users_line}
    file = f"{sysconfig.get_path('purelib')}/trainer/loop.py"
    exec(compile("def step():\n    return users_line()", file, "exec"), names)
    assert ThreadPoolExecutor().submit(names["step"]).result() == "loop.py:2"
    assert names["step"]().startswith("test_wrapping.py:")
