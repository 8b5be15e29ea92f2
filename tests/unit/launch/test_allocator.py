import sys
from pathlib import Path

import pytest

from ampcheck.launch import allocator

NAME = "libtcmalloc_minimal.so.4"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def have(*libraries, prefix="env", in_prefix=False):
        index = tmp_path / "ld.so.cache"
        index.write_text("".join(f"{name}\0/lib/{name}\0" for name in libraries))
        monkeypatch.setattr(allocator, "_LOADER_CACHE", index)
        monkeypatch.setattr(sys, "prefix", str(tmp_path / prefix))
        if in_prefix:
            (tmp_path / prefix / "lib").mkdir(parents=True)
            (tmp_path / prefix / "lib" / NAME).touch()
        return index

    return have


def test_the_systems_tcmalloc_is_preloaded(machine):
    machine("libc.so.6", NAME)
    assert allocator.with_tcmalloc({"A": "1"}) == {"A": "1", "LD_PRELOAD": NAME}


def test_nothing_is_preloaded_without_tcmalloc(machine):
    index = machine("libc.so.6", f"{NAME}1")
    assert allocator.with_tcmalloc({}) == {}
    index.unlink()
    assert allocator.with_tcmalloc({}) == {}


@pytest.mark.parametrize("own", ["libasan.so", ""])
def test_the_users_own_preload_stays(machine, own):
    machine(NAME)
    assert allocator.with_tcmalloc({"LD_PRELOAD": own}) == {"LD_PRELOAD": own}


@pytest.mark.parametrize(("prefix", "is_usable"), [("env", True), ("my env", False)])
def test_condas_tcmalloc_is_used_if_its_path_fits_in_ld_preload(
    machine, tmp_path, prefix, is_usable
):
    machine(prefix=prefix, in_prefix=True)
    expected = str(tmp_path / prefix / "lib" / NAME) if is_usable else None
    assert allocator.find_tcmalloc() == expected


def test_ranks_get_tcmalloc_and_their_children_do_not(launcher, job, monkeypatch):
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    launcher.close()
    (seen,) = launcher.run(job("surroundings", ranks=1))
    is_loaded = "libtcmalloc" in Path(f"/proc/{seen['server']}/maps").read_text()
    assert is_loaded == bool(allocator.find_tcmalloc())
    assert "LD_PRELOAD" not in seen["environment"]
