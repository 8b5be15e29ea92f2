import dataclasses
import json
import os
import shutil
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ampcheck.cases.recipe import TokenFile
from ampcheck.data import tokenizing
from ampcheck.errors import SetupError, UsageError


def ids_of(tokens):
    return np.fromfile(tokens.path, tokens.dtype).tolist()


@pytest.fixture
def word_tokenizer(tmp_path):
    def make(size, unknown="w0"):
        vocabulary = {f"w{index}": index for index in range(size)}
        settings = {
            "version": "1.0",
            "added_tokens": [],
            "truncation": {"max_length": 3, "strategy": "LongestFirst", "stride": 0},
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": unknown},
        }
        (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
        return tmp_path / "tokenizer.json"

    return make


def test_bytes_are_tokenized_once_and_nothing_is_written_beside_the_text(prepare, text, notices):
    tokens = prepare(text)
    written = os.stat(tokens.path)
    assert (tokens.dtype, tokens.vocab_size, tokens.count) == ("uint8", 256, text.stat().st_size)
    assert ids_of(tokens) == list(text.read_bytes())
    assert prepare(text) == tokens
    assert os.stat(tokens.path).st_ino == written.st_ino
    assert len(notices) == 1
    assert list(text.parent.iterdir()) == [text]
    assert TokenFile(**json.loads(json.dumps(dataclasses.asdict(tokens)))) == tokens


def test_callers_at_the_same_time_share_one_build(prepare, text, notices):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(prepare, [text] * 4))) == 1
    assert len(notices) == 1


def test_an_edit_that_keeps_size_and_date_replaces_the_cache(prepare, text, notices, cache):
    old, status = prepare(text), text.stat()
    text.write_bytes(text.read_bytes().upper())
    os.utime(text, ns=(status.st_atime_ns, status.st_mtime_ns))
    new = prepare(text)
    assert ids_of(new) == list(text.read_bytes())
    assert new.digest != old.digest
    assert "stale" in notices[-1]
    assert list(cache.rglob("*.bin")) == [Path(new.path)]


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        (".bin", None),
        (".bin", lambda data: data[:-1]),
        (".bin", lambda data: data[:99] + b"?" + data[100:]),
        (".json", None),
        (".json", lambda data: data[:20]),
        (".json", lambda data: b"[]"),
        (".json", lambda data: data.replace(b"uint8", b"uint16")),
        (".json", lambda data: data.replace(b'"version": 1', b'"version": 2')),
    ],
)
def test_a_damaged_cache_is_rebuilt(prepare, text, notices, suffix, damage):
    tokens = prepare(text)
    victim = Path(tokens.path).with_suffix(suffix)
    if damage:
        victim.write_bytes(damage(victim.read_bytes()))
    else:
        victim.unlink()
    assert prepare(text) == tokens
    assert ids_of(tokens) == list(text.read_bytes())
    assert "damaged" in notices[-1]


def test_the_cache_can_be_switched_off(prepare, text, cache):
    assert ids_of(prepare(text, cache=False)) == list(text.read_bytes())
    assert not cache.exists()


def test_an_unusable_cache_folder_is_named(prepare, text, cache):
    cache.mkdir()
    (cache / "tokens").touch()
    with pytest.raises(SetupError, match="AMPCHECK_CACHE_DIR"):
        prepare(text)


def test_memory_does_not_grow_with_the_text(prepare, text, monkeypatch):
    monkeypatch.setattr(tokenizing, "BLOCK_BYTES", 1 << 14)
    text.write_bytes(b"word " * 1_000_000)
    tracemalloc.start()
    try:
        prepare(text)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("size", "dtype"), [(256, "uint8"), (257, "uint16"), (65537, "uint32")])
def test_the_vocabulary_sets_the_dtype(prepare, text, word_tokenizer, size, dtype):
    text.write_text(f"w1 w{size - 1} w2 w3 w4")
    tokens = prepare(text, tokenizer=word_tokenizer(size))
    assert (tokens.dtype, tokens.vocab_size) == (dtype, size)
    assert ids_of(tokens) == [1, size - 1, 2, 3, 4]


def test_a_changed_tokenizer_makes_the_cache_stale(prepare, text, word_tokenizer, notices):
    prepare(text, tokenizer=word_tokenizer(10))
    assert max(ids_of(prepare(text, tokenizer=word_tokenizer(300)))) == 299
    assert "stale" in notices[-1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("gap", [" ", "\r\n"], ids=["spaces", "lines"])
def test_pieces_give_the_tokens_of_the_whole(
    prepare, text, word_tokenizer, monkeypatch, encoding, gap
):
    monkeypatch.setattr(tokenizing, "PIECE_CHARACTERS", 23)
    text.write_bytes(gap.join(f"w{index}" for index in range(1, 300)).encode(encoding))
    assert ids_of(prepare(text, tokenizer=word_tokenizer(300))) == list(range(1, 300))


def test_a_dtype_given_for_a_text_is_used_if_it_fits(prepare, text):
    assert ids_of(prepare(text, dtype="Int32")) == list(text.read_bytes())
    with pytest.raises(UsageError, match="int8 cannot hold a vocabulary of 256"):
        prepare(text, dtype="int8")


def test_a_bare_bin_needs_its_dtype(prepare, tmp_path, word_tokenizer):
    path = tmp_path / "train.bin"
    np.array([5, 700, 3, 900], "<u2").tofile(path)
    with pytest.raises(UsageError, match=r"--data-dtype.*data_dtype"):
        prepare(path)
    tokens = prepare(path, dtype="uint16")
    assert (ids_of(tokens), tokens.count, tokens.vocab_size) == ([5, 700, 3, 900], 4, 901)
    assert prepare(path, dtype="uint16", tokenizer=word_tokenizer(1000)).vocab_size == 1000
    with pytest.raises(UsageError, match="token id 900, outside the vocabulary of"):
        prepare(path, dtype="uint16", tokenizer=word_tokenizer(900))


@pytest.mark.parametrize(
    ("ids", "dtype", "message"),
    [
        ([1, 2, 3], "uint32", "whole number of uint32"),
        ([1, 700], "uint32", "outside any vocabulary"),
        ([1, 65535], "int16", "token id -1"),
        ([1, 2], "float32", "Use one of uint8"),
    ],
)
def test_a_wrong_dtype_is_refused(prepare, tmp_path, ids, dtype, message):
    np.array(ids, "<u2").tofile(tmp_path / "train.bin")
    with pytest.raises(UsageError, match=message):
        prepare(tmp_path / "train.bin", dtype=dtype)


def test_a_copied_cache_brings_its_dtype(prepare, text, tmp_path):
    tokens = prepare(text, dtype="uint16")
    copy = shutil.copytree(Path(tokens.path).parent, tmp_path / "copy") / Path(tokens.path).name
    assert prepare(copy) == dataclasses.replace(tokens, path=str(copy))
    with pytest.raises(UsageError, match="recorded as uint16, not uint8"):
        prepare(copy, dtype="uint8")


def test_unusable_files_are_named(prepare, text, tmp_path):
    (tmp_path / "empty.txt").touch()
    for name, message in [("no", "not exist"), ("texts", "not a regular"), ("empty.txt", "empty")]:
        with pytest.raises(UsageError, match=f"data file .*{message}"):
            prepare(tmp_path / name)
        with pytest.raises(UsageError, match=f"tokenizer file .*{message}"):
            prepare(text, tokenizer=tmp_path / name)


def test_a_failed_tokenization_leaves_no_cache(prepare, text, word_tokenizer, cache):
    with pytest.raises(UsageError, match="cannot tokenize"):
        prepare(text, tokenizer=word_tokenizer(3, unknown="absent"))
    with pytest.raises(UsageError, match="as a tokenizer"):
        prepare(text, tokenizer=text)
    text.write_bytes("naïve".encode("cp1252"))
    with pytest.raises(UsageError, match="not UTF-8"):
        prepare(text, tokenizer=word_tokenizer(3))
    assert not list(cache.glob("tokens/*/*"))


def test_a_missing_library_names_the_extra(prepare, text, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(SetupError, match=r"\[tokenizers\]"):
        prepare(text, tokenizer=text)
