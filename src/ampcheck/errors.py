"""The errors that are shown to users. Each message names the cause and the fix."""


class AmpcheckError(Exception):
    """The base class. The CLI prints the message without a traceback and exits with status 2."""


class UsageError(AmpcheckError, ValueError):
    """A bad name, option, setting or input file."""


class SetupError(AmpcheckError):
    """This machine cannot do what was asked: no Paddle, no compiler, a full disk."""


class MissingName(RuntimeError):
    """This Paddle lacks a private name that ampcheck uses.

    It is not a SetupError, which would end the whole run: only what needs the name stops working.
    """
