"""The JSON record beside a token file, which holds its dtype, size and checksum."""

import dataclasses
import hashlib
import json
from pathlib import Path

from ampcheck import codec
from ampcheck.cases.recipe import TokenFile
from ampcheck.data.tokenizing import read_blocks
from ampcheck.files import write_atomically

_HEADER = {"format": "ampcheck-tokens", "version": 1}


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    for block in read_blocks(path):
        digest.update(block)
    return digest.hexdigest()


def record_path(token_path: Path) -> Path:
    return token_path.with_suffix(".json")


def write_record(tokens: TokenFile) -> None:
    write_atomically(record_path(Path(tokens.path)), json.dumps(_record(tokens), indent=2) + "\n")


def load_verified(token_path: Path) -> TokenFile | None:
    """Return the token file, or None if it or its record is damaged or of another version."""
    try:
        record = json.loads(record_path(token_path).read_bytes())
        tokens = codec.convert({**record, "path": str(token_path)}, TokenFile)
    except (OSError, ValueError, TypeError):
        return None
    if record == _record(tokens) and token_path.is_file():
        return tokens if file_digest(token_path) == tokens.digest else None
    return None


def _record(tokens: TokenFile) -> dict[str, object]:
    fields = {**_HEADER, **dataclasses.asdict(tokens)}
    del fields["path"]  # the pair of files may be moved
    return {**fields, "checksum": hashlib.sha256(json.dumps(fields).encode()).hexdigest()}
