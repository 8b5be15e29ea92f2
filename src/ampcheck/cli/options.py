"""The options that `run`, `list` and `calibrate` share."""

import argparse
from pathlib import Path

from ampcheck.cases.model_refs import MODELS, ModelRef
from ampcheck.models.loading import load_model_ref
from ampcheck.options import OPTIONS, add_options
from ampcheck.settings import Settings, load_settings

_TRAINING_OPTIONS = [
    name for name, option in OPTIONS.items() if option.help and name not in ("tier", "strict")
]


def add_model_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", metavar="FILE[:NAME]", help="your own ampcheck.Model, in a file or a module"
    )


def add_training_options(parser: argparse.ArgumentParser) -> None:
    add_model_option(parser)
    add_options(parser.add_argument, _TRAINING_OPTIONS)


def settings_from(arguments: argparse.Namespace) -> Settings:
    return load_settings(Path.cwd(), {key: getattr(arguments, key, None) for key in OPTIONS})


def models_from(arguments: argparse.Namespace) -> dict[str, ModelRef]:
    if not arguments.model:
        return MODELS
    model = load_model_ref(arguments.model)
    return {model.name: model}
