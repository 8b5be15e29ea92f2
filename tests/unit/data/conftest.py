import pytest

from ampcheck.data import prepare_tokens


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AMPCHECK_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def notices():
    return []


@pytest.fixture
def prepare(notices):
    return lambda path, **options: prepare_tokens(path, notify=notices.append, **options)


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "texts" / "book.txt"
    path.parent.mkdir()
    path.write_text("w1 w2 naïve w299\n" * 50, "utf-8")
    return path
