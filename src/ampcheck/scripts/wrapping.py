"""Wraps functions that a script calls, and tells the script's errors from ampcheck's own."""

import functools
import inspect
import os
import sys
import sysconfig
import traceback
from types import FrameType

from ampcheck.errors import AmpcheckError
from ampcheck.paddle_types import Function

_LIBRARIES = ("<", sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_NEVER_A_SCRIPT = {"paddle", *sys.stdlib_module_names}
_RECORDING = ("ampcheck.scripts.", "ampcheck.record.", "ampcheck.train.")
_OP_WRAPPERS = ("ampcheck.record.op_watcher", "ampcheck.record.products")
"""Their frames are on the stack of any error that a watched op raises."""


class AmpcheckCrash(BaseException):
    """An error in ampcheck's own code. It is not an `Exception`, so that no script swallows it."""


def wrap(owner: object, name: str, replacement: Function) -> None:
    setattr(owner, name, wrapped(replacement, getattr(owner, name)))


def wrapped(replacement: Function, function: Function) -> Function:
    """Return a function that calls `replacement` with `function` and then its own arguments."""

    @functools.wraps(function)
    def call_original(*arguments: object, **options: object) -> object:
        return function(*arguments, **options)

    @functools.wraps(function)
    def call_replacement(*arguments: object, **options: object) -> object:
        try:
            return replacement(call_original, *arguments, **options)
        except Exception as error:
            if not _is_our_error(error):
                raise
            if _accepts(function, arguments, options):
                raise AmpcheckCrash(f"{type(error).__name__}: {error}") from error
        return call_original(*arguments, **options)  # it raises its own error on the arguments

    return call_replacement


def reporting_crashes(function: Function) -> Function:
    """Wrap ampcheck's own work on a rank, so that its errors are not blamed on the script."""
    return wrapped(lambda _: function(), function)


def users_line() -> str:
    """Return the innermost line of the script on the stack, such as "train.py:12".

    A script that is itself an installed package has only frames that belong to a library.
    """
    frames = callers()
    installed = (frame for frame in frames if _package_of(frame) not in _NEVER_A_SCRIPT)
    frame = next(filter(_is_users, frames), None) or next(installed, None)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def callers() -> list[FrameType]:
    """Return the frames outside ampcheck, innermost first."""
    frames = traceback.walk_stack(inspect.currentframe())
    return [frame for frame, _ in frames if _package_of(frame) != "ampcheck"]


def calling_package() -> str:
    """Return the package whose code called the innermost wrapped function."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    wrapper = next(frame for frame in frames if frame.f_code.co_name == "call_replacement")
    return _package_of(wrapper.f_back or wrapper)


def is_inside_wrapper(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals is globals() for frame, _ in frames)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_users(frame: FrameType) -> bool:
    is_library = frame.f_code.co_filename.startswith(_LIBRARIES)
    return not is_library and _package_of(frame) not in ("paddle", "ampcheck")


def _is_our_error(error: Exception) -> bool:
    """Return whether ampcheck caused the error. One in a library counts as its caller's."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = str(frame.f_globals.get("__name__"))
        if _is_users(frame) or (module, frame.f_code.co_name) == (__name__, "call_original"):
            return False
        if module.startswith(_RECORDING) and module not in _OP_WRAPPERS:
            break
    return not isinstance(error, AmpcheckError)


def _accepts(function: Function, arguments: tuple[object, ...], options: dict[str, object]) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **options)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # a built-in function may have no signature
    return True
