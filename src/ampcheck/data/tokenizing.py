"""Tokenizers that read a text file in pieces, so that its size is not limited by memory."""

import codecs
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ampcheck.errors import SetupError, UsageError

BLOCK_BYTES = 1 << 20
PIECE_CHARACTERS = 1 << 15
_PIECES_AT_ONCE = 16
# Tokenizers do not merge across the space between two words, so a cut there changes no token.
_UP_TO_LAST_WORD_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)


def read_blocks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                yield block
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}.") from error


class ByteTokenizer:
    vocab_size = 256

    def tokenize(self, path: Path) -> Iterator[NDArray[np.integer]]:
        return (np.frombuffer(block, np.uint8) for block in read_blocks(path))


class JsonTokenizer:
    """Tokenizes with a tokenizer.json file, through the `tokenizers` library."""

    def __init__(self, path: Path) -> None:
        try:
            import tokenizers
        except ImportError as error:
            raise SetupError(
                "--tokenizer needs the tokenizers library: pip install 'ampcheck[tokenizers]'"
            ) from error
        self._path = path
        try:
            # The file may carry its model's context length, which would drop most of the text.
            settings = json.loads(path.read_bytes()) | {"truncation": None, "padding": None}
            loaded = tokenizers.Tokenizer.from_str(json.dumps(settings))
            # From tokenizers 1.0 on, only a compiled tokenizer encodes.
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
            self.vocab_size: int = max(self._tokenizer.get_vocab().values()) + 1
        except Exception as error:  # the library raises nothing narrower
            raise UsageError(
                f"cannot load {path} as a tokenizer ({error}). Give a model's tokenizer.json."
            ) from error

    def tokenize(self, path: Path) -> Iterator[NDArray[np.integer]]:
        pieces = _text_pieces(path)
        while batch := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
            try:
                encodings = self._tokenizer.encode_batch(batch, add_special_tokens=False)
            except Exception as error:
                raise UsageError(
                    f"{self._path} cannot tokenize {path} ({error}). Use another tokenizer."
                ) from error
            yield from (np.array(encoding.ids, np.int64) for encoding in encodings)


def _text_pieces(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    rest = ""
    try:
        with path.open(encoding="utf-16" if wide else "utf-8-sig") as text:
            while len(piece := rest + text.read(PIECE_CHARACTERS)) > len(rest):
                gap = _UP_TO_LAST_WORD_GAP.match(piece)
                cut = gap.end() if gap else piece.rfind("\n") + 1 or len(piece)
                yield piece[:cut]
                rest = piece[cut:]
    except UnicodeError as error:
        raise UsageError(
            f"{path} is not UTF-8 text. Save it as UTF-8, or leave out --tokenizer to train on "
            "its bytes."
        ) from error
    if rest:
        yield rest
