"""Uploads a coverage report, and the test results beside it, with Codecov's own CLI.

Reads CODECOV_TOKEN, CODECOV_SLUG and CODECOV_URL, and otherwise asks GitHub Actions or git.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ampcheck.errors import AmpcheckError, SetupError, UsageError
from ampcheck.report.cobertura import read_cobertura

_REMOTE = re.compile(r"(?:\w+://(?:[^/]*@)?|[^/]*@)([^/:]+)(?::\d+/|[:/])(.+?)(?:\.git)?/?")


@dataclass(frozen=True)
class Commit:
    service: str
    slug: str
    sha: str
    branch: str
    pull_request: str


class _Head(msgspec.Struct):
    sha: str = ""
    ref: str = ""
    label: str = ""


class _PullRequest(msgspec.Struct):
    number: int = 0
    head: _Head = msgspec.field(default_factory=_Head)


class _GitHubEvent(msgspec.Struct):
    pull_request: _PullRequest | None = None


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ci/upload_coverage.sh", description=__doc__)
    parser.add_argument("report", nargs="?", type=Path, default=Path("coverage.xml"))
    parser.add_argument("--flag", choices=["cpu", "gpu"], default="cpu", help="default: cpu")
    parser.add_argument("--sha", help="default: the pull request's head, or HEAD")
    parser.add_argument("--branch", help="for a fork without a token: OWNER:BRANCH")
    parser.add_argument("--dry-run", action="store_true", help="do everything but send")
    parser.add_argument(
        "--timeout", type=int, default=120, metavar="SECONDS", help="for it all; default: 120"
    )
    arguments = parser.parse_args(argv)
    try:
        _upload(arguments)
    except AmpcheckError as error:
        print(f"upload: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    return 0


def _upload(arguments: argparse.Namespace) -> None:
    read_cobertura(arguments.report)  # validates it, which the CLI does not
    token, url = _setting("CODECOV_TOKEN"), _setting("CODECOV_URL").rstrip("/")
    if not re.fullmatch(r"[!-~]*", token):
        raise UsageError("CODECOV_TOKEN holds spaces or odd characters. Copy the token again.")
    if url and not url.startswith(("http://", "https://")):
        raise UsageError("CODECOV_URL must start with https:// or http://.")
    commit = find_commit(arguments.sha, arguments.branch, has_token=bool(token))
    options = [
        *("--fail-on-error", "--plugin=noop", "--disable-search", "--disable-file-fixes"),
        *(f"--git-service={commit.service}", f"--slug={commit.slug}", f"--sha={commit.sha}"),
        f"--flag={arguments.flag}",
        *([f"--branch={commit.branch}"] if commit.branch else []),
        *([f"--pr={commit.pull_request}"] if commit.pull_request else []),
        *(["--dry-run"] if arguments.dry_run else []),
    ]
    uploads = [(arguments.report, ["upload-coverage"])]
    test_results = arguments.report.with_name("junit.xml")
    if test_results.is_file() and test_results.stat().st_size:
        uploads.append((test_results, ["do-upload", "--report-type=test_results"]))
    deadline = time.monotonic() + arguments.timeout
    for file, command in uploads:
        try:
            _run_cli([*command, *options, f"--file={file.resolve()}"], token, url, deadline)
        except subprocess.TimeoutExpired:
            raise SetupError(
                f"Codecov did not take {file} within {arguments.timeout} s. "
                "Try again later, or raise --timeout."
            ) from None
        print(
            f"upload: {'would send' if arguments.dry_run else 'sent'} {file} for {commit.slug} "
            f"at {commit.sha[:12]}, flag {arguments.flag}{'' if token else ', without a token'}"
        )


def find_commit(sha: str | None, branch: str | None, *, has_token: bool) -> Commit:
    remote = _REMOTE.fullmatch(_git("ls-remote", "--get-url"))
    slug = _setting("CODECOV_SLUG") or _setting("GITHUB_REPOSITORY") or (remote and remote[2])
    if not slug or not re.fullmatch(r"[^/\s]+(/[^/\s]+)+", slug):
        raise UsageError("cannot tell which repository this is. Set CODECOV_SLUG=OWNER/REPO.")
    service = {"gitlab.com": "gitlab", "bitbucket.org": "bitbucket"}.get(
        remote[1] if remote else ""
    )
    pull_request = _github_pull_request()
    head = pull_request.head
    # The CLI's own guess would give a merge on the main branch to the merged commit.
    sha = sha or head.sha or _git("rev-parse", "--verify", "HEAD") or _setting("GITHUB_SHA")
    if not re.fullmatch(r"[0-9a-f]{40}", sha):
        raise UsageError("cannot tell which commit this is. Give all 40 digits in --sha.")
    # Codecov asks for no token on a branch named OWNER:BRANCH, which is GitHub's label for it.
    branch = branch or (head.ref if has_token else head.label)
    return Commit(service or "github", slug, sha, branch, str(pull_request.number or ""))


def _github_pull_request() -> _PullRequest:
    path = _setting("GITHUB_EVENT_PATH")
    try:
        event = Path(path).read_bytes() if path else b"{}"
        return msgspec.json.decode(event, type=_GitHubEvent).pull_request or _PullRequest()
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read GITHUB_EVENT_PATH={path}: {error}") from error


def _run_cli(arguments: list[str], token: str, url: str, deadline: float) -> None:
    """Run Codecov's CLI without printing its output, whose tracebacks can hold the token."""
    # Only its verbose output gives the HTTP status.
    command = [sys.executable, "-m", "codecov_cli.main", "--disable-telem", "--verbose"]
    run = subprocess.run(
        [*command, *([f"--enterprise-url={url}"] if url else []), *arguments],
        env={**os.environ, "CODECOV_TOKEN": token},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=deadline - time.monotonic(),
    )
    if run.returncode:
        raise SetupError(explain_failure(run.stdout, token))


def explain_failure(output: str, token: str) -> str:
    if refusal := re.search(r"HTTP Error (401|403)", output):
        fix = "Check CODECOV_TOKEN and CODECOV_SLUG." if token else "Set CODECOV_TOKEN."
        return f"Codecov refused the upload: not authorized ({refusal[1]}). {fix}"
    if "too many retries" in output:
        answers = re.findall(r"status code was (5\d\d)", output)
        cause = f"it answers {answers[-1]}" if answers else "no connection"
        return f"Codecov is down ({cause}) after 3 tries. Try again later, or check CODECOV_URL."
    status = re.search(r"HTTP Error \d+", output)
    last = (output.replace(token, "***") if token else output).strip().rpartition("\n")[2]
    return f"Codecov's CLI failed{f' with {status[0]}' if status else ''}: {last[:300]}"


def _setting(name: str) -> str:
    """Read a variable, stripped: secrets are often pasted with a line end."""
    return os.environ.get(name, "").strip()


def _git(*arguments: str) -> str:
    try:
        return subprocess.check_output(
            ["git", *arguments], stderr=subprocess.DEVNULL, text=True
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


if __name__ == "__main__":
    sys.exit(main())
