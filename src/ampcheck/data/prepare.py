"""Converts the file given to `--data` into a token file that ranks can memory-map."""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from filelock import FileLock

from ampcheck.cases.recipe import TokenFile
from ampcheck.data.record import file_digest, load_verified, write_record
from ampcheck.data.tokenizing import ByteTokenizer, JsonTokenizer, read_blocks
from ampcheck.data.tokens import stored_dtype
from ampcheck.errors import SetupError, UsageError
from ampcheck.files import atomic_file, cache_dir

DTYPES = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
# Larger than any real vocabulary. A larger id means that the file was read with too wide a dtype.
_LARGEST_VOCABULARY = 1 << 21
_DTYPE_OPTION = "--data-dtype (or data_dtype under [tool.ampcheck])"


def prepare_tokens(
    path: Path,
    *,
    tokenizer: Path | None = None,
    dtype: str | None = None,
    cache: bool = True,
    notify: Callable[[str], None],
) -> TokenFile:
    """Tokenize a text, or check a `.bin` of token ids. Processes may call this at the same time.

    Without `cache`, the tokens go to a temporary file that lasts until this process ends.
    """
    _require_file(path, "data")
    if tokenizer is not None:
        _require_file(tokenizer, "tokenizer")
    if dtype is not None:
        dtype = dtype.strip().lower()
        if dtype not in DTYPES:
            raise UsageError(f"{_DTYPE_OPTION} is {dtype!r}. Use one of {', '.join(DTYPES)}.")
    if path.suffix.lower() == ".bin":
        return _describe_bin(path.resolve(), tokenizer, dtype)
    try:
        if cache:
            return _cached(path, tokenizer, dtype, notify)
        folder = tempfile.mkdtemp(prefix="ampcheck-tokens-")
    except OSError as error:
        raise SetupError(
            f"cannot store the tokens of {path}: {error}. Free some space there, or set "
            "AMPCHECK_CACHE_DIR to a folder that you can write."
        ) from error
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    notify(f"tokenizing {path}, without a cache")
    return _tokenize(path, tokenizer, dtype, Path(folder, "tokens.bin"))


def _require_file(path: Path, role: str) -> None:
    if not os.path.isfile(path):
        problem = "is not a regular file" if os.path.exists(path) else "does not exist"
        raise UsageError(f"the {role} file {path} {problem}. Check the path given to --{role}.")
    if not path.stat().st_size:
        raise UsageError(f"the {role} file {path} is empty. Check the path given to --{role}.")


def _cached(
    path: Path, tokenizer: Path | None, dtype: str | None, notify: Callable[[str], None]
) -> TokenFile:
    inputs = [path] if tokenizer is None else [path, tokenizer]
    folder = cache_dir() / "tokens" / _key(dtype, *(file.resolve() for file in inputs))
    # The name is a hash of the content, so the tokens of a running job never change under it.
    target = folder / f"{_key(*map(file_digest, inputs))}.bin"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if tokens := load_verified(target):
            return tokens
        leftovers = list(folder.iterdir())
        if any(file.stem == target.stem for file in leftovers):
            notify(f"the token cache of {path} is damaged or of another version: rebuilding it")
        elif any(file.suffix == ".bin" for file in leftovers):
            notify(f"the token cache of {path} is stale, as its source changed: rebuilding it")
        else:
            notify(f"tokenizing {path} into {target}")
        for file in leftovers:
            file.unlink()
        tokens = _tokenize(path, tokenizer, dtype, target)
        write_record(tokens)
        return tokens


def _key(*parts: object) -> str:
    return hashlib.sha256(ascii([str(part) for part in parts]).encode()).hexdigest()[:20]


def _tokenize(path: Path, tokenizer: Path | None, dtype: str | None, target: Path) -> TokenFile:
    encoder = ByteTokenizer() if tokenizer is None else JsonTokenizer(tokenizer)
    narrowest = np.min_scalar_type(encoder.vocab_size - 1).name
    dtype = dtype or narrowest
    if np.iinfo(dtype).max < encoder.vocab_size - 1:
        raise UsageError(
            f"{dtype} cannot hold a vocabulary of {encoder.vocab_size}. Leave out "
            f"{_DTYPE_OPTION}, and {narrowest} is chosen."
        )
    digest, count = hashlib.sha256(), 0
    with atomic_file(target) as file:
        for ids in encoder.tokenize(path):
            block = ids.astype(stored_dtype(dtype)).tobytes()
            file.write(block)
            digest.update(block)
            count += len(ids)
    return TokenFile(str(target), dtype, encoder.vocab_size, count, digest.hexdigest())


def _describe_bin(path: Path, tokenizer: Path | None, dtype: str | None) -> TokenFile:
    if recorded := load_verified(path):
        if dtype not in (None, recorded.dtype):
            raise UsageError(
                f"{path} is recorded as {recorded.dtype}, not {dtype}. Leave out {_DTYPE_OPTION}."
            )
        return recorded
    if dtype is None:
        raise UsageError(
            f"{path} is a bare .bin: no valid record says how wide its tokens are. Give its dtype "
            f"with {_DTYPE_OPTION}; uint16 is usual for up to 65536 ids, and uint32 above that."
        )
    stored = stored_dtype(dtype)
    count, spare_bytes = divmod(path.stat().st_size, stored.itemsize)
    if spare_bytes:
        raise UsageError(
            f"{path} does not hold a whole number of {dtype} tokens. Either it is cut short, or "
            f"{_DTYPE_OPTION} is wrong."
        )
    digest, lowest, highest = hashlib.sha256(), 0, 0
    for block in read_blocks(path):
        digest.update(block)
        ids = np.frombuffer(block, stored)
        lowest, highest = min(lowest, int(ids.min())), max(highest, int(ids.max()))
    limit = _LARGEST_VOCABULARY if tokenizer is None else JsonTokenizer(tokenizer).vocab_size
    if lowest < 0 or highest >= limit:
        raise UsageError(
            f"read as {dtype}, {path} holds the token id {lowest or highest}, outside "
            f"{f'the vocabulary of {tokenizer}' if tokenizer else 'any vocabulary'} "
            f"(0 to {limit - 1}). Check {_DTYPE_OPTION}."
        )
    vocab_size = highest + 1 if tokenizer is None else limit
    return TokenFile(str(path), dtype, vocab_size, count, digest.hexdigest())
