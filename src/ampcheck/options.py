"""The one table of settings, from which pytest's options, the commands' and pyproject.toml's come.

The pytest plugin imports this in every project, so it uses only the standard library.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

DEVICES = ("auto", "gpu", "cpu")
LAUNCHERS = ("fork", "paddle")
MIN_STEPS = 20
_MAX_STEPS = 1_000_000
_MAX_SEED = 2**31 - 1


@dataclass(frozen=True)
class ValueType:
    description: str
    """Completes an error message's "must be ..."."""
    accepts: Callable[[object], bool]
    argparse_keywords: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Option:
    type: ValueType
    help: str = ""
    """Empty for a setting that only pyproject.toml can give."""


def is_path(value: object) -> bool:
    return isinstance(value, str | Path) and value != "" and "\0" not in str(value)


def _choice(*words: str) -> ValueType:
    return ValueType(" or ".join(words), words.__contains__, {"choices": words})


def _integer(low: int, high: int) -> ValueType:
    return ValueType(
        f"a whole number from {low} to {high:,}",
        lambda value: type(value) is int and low <= value <= high,
        {"type": int, "metavar": "N"},
    )


def _between(low: float, high: float) -> ValueType:
    return ValueType(
        f"between {low} and {high}",
        lambda value: (type(value) is int or type(value) is float) and low < value < high,
        {"type": float, "metavar": "X"},
    )


_FLAG = ValueType("true or false", lambda value: isinstance(value, bool), {"action": "store_true"})
_FILE = ValueType("a path", is_path, {"metavar": "FILE"})
_FOLDER = ValueType("a path", is_path, {"metavar": "DIR"})
_DTYPE = ValueType(
    'a dtype such as "uint16"', lambda value: isinstance(value, str), {"metavar": "DTYPE"}
)
_BOUNDS = ValueType(
    "a path or a table of bounds",
    lambda value: is_path(value) or isinstance(value, dict),
    {"metavar": "FILE"},
)
_BUG_IDS = ValueType(
    "a list of known bugs' ids",
    lambda value: isinstance(value, list | tuple) and all(isinstance(bug, str) for bug in value),
    {"metavar": "ID,..."},
)

OPTIONS = {
    "device": Option(_choice(*DEVICES), "where the ranks run; default: auto"),
    "launcher": Option(
        _choice(*LAUNCHERS), "how the ranks start; default: fork on CPU, paddle on GPUs"
    ),
    "tier": Option(_choice("pr", "full"), "which set of cases; default: pr"),
    "strict": Option(_FLAG, "fail a case that this machine cannot run, rather than skip it"),
    "seed": Option(_integer(0, _MAX_SEED), "the seed of the weights and the data; default: 0"),
    "jitter": Option(
        _integer(0, _MAX_SEED), "make CPU ranks differ as another device may, by seed N; default: 0"
    ),
    "steps": Option(
        _integer(MIN_STEPS, _MAX_STEPS), f"training steps; default and minimum: {MIN_STEPS}"
    ),
    "results": Option(_FOLDER, "where runs are stored; default: amp-results"),
    "fixed_bugs": Option(_BUG_IDS, "known bugs that this Paddle has fixed"),
    "tolerances": Option(_BOUNDS, "a TOML file of bounds that override the built-in ones"),
    "data": Option(_FILE, "text, or a .bin file of tokens, for the language models"),
    "tokenizer": Option(_FILE, "a tokenizer.json for the text; default: one token for each byte"),
    "data_dtype": Option(_DTYPE, "the dtype of a .bin file made elsewhere, such as uint16"),
    "data_cache": Option(_FLAG),
    "validation_fraction": Option(_between(0, 1)),
    "stall_seconds": Option(_between(0, 86400)),
}
"""Each key is also a field of `Settings`, which holds the default."""


SCRIPT_OPTIONS = {
    "device": "auto, the default, uses GPUs where there is one for each rank",
    "launcher": "paddle goes through paddle.distributed.launch; default: fork",
    "steps": "stop after N optimizer steps; default: 20",
    "seed": "for what the script leaves unseeded; default: 0",
    "stall_seconds": "show every rank's stack and stop, once all have been idle this long; "
    "default: only once all wait for one another",
}
"""The help of the options that mean something else for a user's script."""


def flag(name: str, prefix: str = "") -> str:
    return f"--{prefix}{name.replace('_', '-')}"


def add_options(add: Callable[..., object], names: Iterable[str], prefix: str = "") -> None:
    """Define options with argparse's `add_argument` or pytest's `addoption`."""
    for name in names:
        option = OPTIONS[name]
        add(flag(name, prefix), default=None, help=option.help, **option.type.argparse_keywords)


def add_script_option(add: Callable[..., object], name: str, default: object = None) -> None:
    """Define one of SCRIPT_OPTIONS with argparse's `add_argument`."""
    keywords = OPTIONS[name].type.argparse_keywords
    add(flag(name), default=default, help=SCRIPT_OPTIONS[name], **keywords)
