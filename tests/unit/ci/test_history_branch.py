import pytest


@pytest.fixture
def clones(tmp_path, checkout, git, commit):
    commit(checkout)
    git(tmp_path, "clone", "--bare", checkout, "origin")
    for name in ("one", "two", "reader"):
        git(tmp_path, "clone", "--depth=1", (tmp_path / "origin").as_uri(), name)
    return [tmp_path / name for name in ("one", "two", "reader")]


def test_two_runs_that_publish_at_once_both_persist(clones, run, write, git):
    first, second, reader = clones
    run(reader / "ci/history.sh", "fetch")  # before the branch exists
    write(first / "amp-history/runs/a/1.json", "one")
    write(first / "amp-history/runs/.lock", "")
    write(second / "amp-history/runs/b/2.json", "two")
    # The second gets in between the first's look at the branch and its push.
    overtake = f'#!/bin/sh\nrm "$0"\nexec "{second}/ci/history.sh" publish\n'
    write(first / ".git/hooks/pre-push", overtake)
    run(first / "ci/history.sh", "publish")
    run(first / "ci/history.sh", "publish")  # with nothing new

    run(reader / "ci/history.sh", "fetch")
    files = [path for path in sorted((reader / "amp-history").rglob("*")) if path.is_file()]
    assert [path.read_text() for path in files] == ["one", "two"]
    assert git(reader, "rev-list", "--count", "FETCH_HEAD") == "2"
    assert git(first, "status", "--porcelain") == "?? amp-history/"


def test_unreachable_remote_is_not_an_empty_history(checkout, run, commit):
    commit(checkout)
    assert "cannot reach" in run(checkout / "ci/history.sh", "fetch", status=2).stderr
