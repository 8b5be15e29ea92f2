"""`ampcheck list`: prints the name of each case on a line."""

import argparse

from ampcheck.cases import matrix
from ampcheck.cases.case import MEANINGS
from ampcheck.cases.model_refs import MODELS
from ampcheck.cli import options
from ampcheck.options import add_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser.add_argument, ["tier"])
    parser.add_argument("--words", action="store_true", help="explain the words of a name instead")
    options.add_model_option(parser)


def run(arguments: argparse.Namespace) -> int:
    tier, models = options.settings_from(arguments).tier, options.models_from(arguments)
    if arguments.words:
        print("models:", *models)
        print(*(f"{word:14} {meaning}" for word, meaning in MEANINGS.items()), sep="\n")
    elif models is MODELS:
        print(*matrix.tier(tier), sep="\n")
    else:
        (model,) = models.values()
        print(*matrix.for_model(model, tier), sep="\n")
    return 0
