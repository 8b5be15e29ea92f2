"""Finds a user's Model, and the name under which ranks can import it."""

import contextlib
import sys
import traceback
import warnings
from pathlib import Path
from types import ModuleType
from typing import get_args

from ampcheck.cases.case import parse_case
from ampcheck.cases.features import Word
from ampcheck.cases.model_refs import MODELS, ModelRef
from ampcheck.errors import AmpcheckError, UsageError
from ampcheck.launch import load_object
from ampcheck.models.api import Model

_WORDS = get_args(Word)
_WORDS_ALLOWED_AS_NAMES = ("legacylinear", *_WORDS[_WORDS.index("ref64") + 1 :])
"""Features that no default case of a user's model has. A model of that name hides the feature."""


def load_model_ref(spec: str) -> ModelRef:
    """Load "file.py" or "package.module", followed by ":name" unless the name is `model`."""
    location, colon, attribute = spec.rpartition(":")
    if not colon:
        location, attribute = spec, "model"
    if location.endswith(".py"):
        if not Path(location).is_file():
            raise UsageError(f"--model {spec}: there is no file {location}. Check the path.")
        location = str(Path(location).resolve())
    else:
        sys.path.insert(0, "")
    source = f"{location}:{attribute}"
    warnings.filterwarnings("ignore", "No ccache found")  # nothing here compiles with it
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for names and JSON
            model = load_object(source)
    except AmpcheckError as error:
        raise UsageError(f"--model {spec}: {error}") from error
    except (Exception, SystemExit) as error:  # whatever the user's module raises as it is imported
        raise UsageError(f"--model {spec}: {_describe(error)}") from error
    if not isinstance(model, Model):
        raise UsageError(f"--model {spec}: {attribute} is a {type(model).__name__}, not a Model.")
    return _checked_ref(model, source)


def find_model_ref(model: Model, module: ModuleType) -> ModelRef:
    """Look for `model` among the globals of a test module."""
    for name, value in vars(module).items():
        if value is model:
            return _checked_ref(model, f"{_location(module)}:{name}")
    raise UsageError(
        f"ranks cannot import the model {model.name!r}. Give it a name at the top level of the "
        "test module, as in `model = ampcheck.Model(...)`."
    )


def _location(module: ModuleType) -> str:
    """Return the module's dotted name if ranks can import it, as relative imports need that.

    Otherwise return its path.
    """
    file = Path(module.__file__ or "").resolve()
    depth = module.__name__.count(".")
    root = file.parents[min(depth, len(file.parents) - 1)]
    is_importable = any(Path(entry).resolve() == root for entry in sys.path)
    return module.__name__ if depth and is_importable else str(file)


def _checked_ref(model: Model, source: str) -> ModelRef:
    if model.name not in (*MODELS, *_WORDS_ALLOWED_AS_NAMES) and _is_reserved_word(model.name):
        raise UsageError(
            f"name={model.name!r} already has a meaning in the names of cases: choose another."
        )
    return model.ref(source)


def _is_reserved_word(word: str) -> bool:
    try:
        parse_case(f"mlp-{word}")
    except UsageError:
        return False
    return True


def _describe(error: BaseException) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
    where = f" at line {frames[0].lineno}" if frames else ""
    return f"importing it raised {type(error).__name__}{where}: {error}"
