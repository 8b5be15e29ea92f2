"""Codecov's real CLI, against a stand-in on loopback."""

import json
import runpy
import threading
from pathlib import Path

import pytest
import upload_coverage

Codecov = runpy.run_path(str(Path(__file__).with_name("codecov_standin.py")))["Codecov"]
TOKEN = "made-up-secret"


@pytest.fixture(autouse=True)
def codecov(monkeypatch, _outside_any_ci):
    with Codecov() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("CODECOV_URL", server.url + "/")
        monkeypatch.setenv("CODECOV_TOKEN", TOKEN + "\n")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture(autouse=True)
def head(tmp_path, monkeypatch, write, git, commit, coverage_xml):
    write(tmp_path / "coverage.xml", coverage_xml({"a.py": "cm"}))
    sha = commit(tmp_path)
    git(tmp_path, "remote", "add", "origin", "git@github.com:owner/repo.git")
    monkeypatch.chdir(tmp_path)
    return sha


@pytest.fixture
def failure(capfd):
    def failure(*arguments):
        assert upload_coverage.main(arguments) != 0
        printed = capfd.readouterr()
        assert printed.out == ""
        assert TOKEN not in printed.err
        (line,) = printed.err.splitlines()
        return line

    return failure


def test_script_sends_the_report_and_the_test_results(codecov, head, root, run, write):
    write(Path("junit.xml"), "<testsuites/>")
    result = run(root / "ci/upload_coverage.sh", "--flag", "gpu")
    (path, token, report), (_, _, results) = codecov.posts
    assert path == "/upload/github/owner::::repo/upload-coverage"
    assert token == f"token {TOKEN}"
    assert (report["commitid"], report["branch"], report["flags"]) == (head, "main", ["gpu"])
    assert report["cli_args"]["disable_telem"] is True
    assert results["commit"] == head
    assert codecov.files == [Path("coverage.xml").read_text(), "<testsuites/>"]
    assert TOKEN not in result.stdout + result.stderr


def test_fork_uploads_without_a_token_and_outlasts_one_error(codecov, monkeypatch, write):
    head = {"sha": "f" * 40, "ref": "fix", "label": "visitor:fix"}
    write(Path("event.json"), json.dumps({"pull_request": {"number": 7, "head": head}}))
    monkeypatch.setenv("GITHUB_EVENT_PATH", "event.json")
    monkeypatch.setenv("CODECOV_TOKEN", "")
    monkeypatch.setenv("CODECOV_SLUG", "other/name")
    codecov.statuses = [500]
    assert upload_coverage.main([]) == 0
    path, token, body = codecov.posts[-1]
    assert "other::::name" in path
    assert token is None
    assert (body["branch"], body["commitid"], body["pullid"]) == ("visitor:fix", "f" * 40, "7")
    assert len(codecov.files) == 1
    assert upload_coverage.find_commit(None, None, has_token=True).branch == "fix"


def test_dry_run_sends_nothing(codecov, capsys):
    assert upload_coverage.main(["--dry-run"]) == 0
    assert "would send coverage.xml for owner/repo" in capsys.readouterr().out
    assert codecov.posts == []


@pytest.mark.parametrize(
    ("statuses", "message"),
    [([401], "not authorized (401). Check CODECOV_TOKEN"), ([503] * 9, "down (it answers 503)")],
    ids=["refused", "down"],
)
def test_server_failure_is_one_line(codecov, failure, statuses, message):
    codecov.statuses = list(statuses)
    assert message in failure()


def test_silent_server_times_out(codecov, failure):
    codecov.hang = True
    assert "within 1 s" in failure("--timeout", "1")


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), ("", "is empty"), ("<coverage/>", "is empty"), ("<cov", "is not a")],
)
def test_unusable_report_is_not_sent(codecov, failure, content, message):
    if content is not None:
        Path("bad.xml").write_text(content)
    assert message in failure("bad.xml")
    assert codecov.posts == []


@pytest.mark.parametrize(
    ("name", "value"), [("CODECOV_TOKEN", f"{TOKEN}\nmore"), ("CODECOV_SLUG", "no-owner")]
)
def test_bad_setting_is_named(monkeypatch, failure, name, value):
    monkeypatch.setenv(name, value)
    assert name in failure()


def test_unforeseen_failure_hides_the_token():
    message = upload_coverage.explain_failure(f"Traceback\nOops: 'token {TOKEN}'\n", TOKEN)
    assert message == "Codecov's CLI failed: Oops: 'token ***'"


@pytest.mark.parametrize(
    ("remote", "service", "slug"),
    [
        ("https://user:key@github.com/a/b.git", "github", "a/b"),
        ("ssh://git@gitlab.com:22/a/b/c", "gitlab", "a/b/c"),
    ],
)
def test_repository_comes_from_the_remote(git, remote, service, slug):
    git(".", "remote", "set-url", "origin", remote)
    commit = upload_coverage.find_commit(None, None, has_token=True)
    assert (commit.service, commit.slug) == (service, slug)


def test_local_remote_is_no_repository_name(git, failure):
    git(".", "remote", "set-url", "origin", "/srv/repo")
    assert "Set CODECOV_SLUG" in failure()
