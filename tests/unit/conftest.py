import pytest


@pytest.fixture(scope="session")
def launcher():
    """CPU ranks forked from one warm process, so that all tests share one import of Paddle."""
    from ampcheck.launch import open_launcher

    with open_launcher("cpu", "fork", preload=["ampcheck.train"]) as opened:
        yield opened
