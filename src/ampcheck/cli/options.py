"""The options that `run`, `list` and `calibrate` share."""

import argparse
from pathlib import Path

from ampcheck.cases.model_refs import MODELS, ModelRef
from ampcheck.models.loading import load_model_ref
from ampcheck.settings import CHOICES, Settings, load_settings

_SETTINGS = (
    "device",
    "launcher",
    "seed",
    "steps",
    "data",
    "tokenizer",
    "data_dtype",
    "tolerances",
    "results",
    "tier",
    "fixed_bugs",
)


def add_model_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", metavar="FILE[:NAME]", help="your own ampcheck.Model, in a file or a module"
    )


def add_training_options(parser: argparse.ArgumentParser) -> None:
    add_model_option(parser)
    parser.add_argument("--device", choices=CHOICES["device"], help="default: auto")
    parser.add_argument("--launcher", choices=CHOICES["launcher"], help="default: fork on CPU")
    parser.add_argument("--seed", type=int, help="of the weights and the batches; default: 0")
    parser.add_argument("--steps", type=int, help="default, and the least: 20")
    parser.add_argument("--data", type=Path, help="text, or a .bin of tokens, for language models")
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer.json; default: bytes")
    parser.add_argument("--data-dtype", help="the dtype of a .bin made elsewhere, such as uint16")
    parser.add_argument("--tolerances", type=Path, help="a TOML file of bounds that take priority")
    parser.add_argument("--fixed-bugs", metavar="ID,...", help="known bugs that this Paddle lacks")
    parser.add_argument("--results", type=Path, help="where runs are stored; default: amp-results")


def settings_from(arguments: argparse.Namespace) -> Settings:
    return load_settings(Path.cwd(), {key: getattr(arguments, key, None) for key in _SETTINGS})


def models_from(arguments: argparse.Namespace) -> dict[str, ModelRef]:
    if not arguments.model:
        return MODELS
    model = load_model_ref(arguments.model)
    return {model.name: model}
