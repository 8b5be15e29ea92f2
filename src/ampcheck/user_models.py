"""Finds a user's Model, and the name under which ranks can import it."""

import sys
from pathlib import Path
from typing import Any

from ampcheck.errors import AmpcheckError, UsageError
from ampcheck.launch import load_object
from ampcheck.model import Model, ModelRef


def load_model_ref(spec: str) -> ModelRef:
    """`spec` is "file.py" or "package.module", with ":name" unless the name is `model`."""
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
    try:
        model = load_object(source)
    except AmpcheckError:
        raise
    except Exception as error:  # whatever the user's module raises as it is imported
        raise UsageError(f"--model {spec}: {type(error).__name__}: {error}") from error
    if not isinstance(model, Model):
        raise UsageError(f"--model {spec}: {attribute} is a {type(model).__name__}, not a Model.")
    return model.ref(source)


def find_model_ref(model: Model, namespace: dict[str, Any]) -> ModelRef:
    """Look for `model` among the globals of a test module."""
    for name, value in namespace.items():
        if value is model and "__file__" in namespace:
            return model.ref(f"{Path(namespace['__file__']).resolve()}:{name}")
    raise UsageError(
        f"ranks cannot import the model {model.name!r}. Give it a name at the top level of the "
        "test module, as in `model = ampcheck.Model(...)`."
    )
