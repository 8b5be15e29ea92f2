"""Runs the suite on a given Paddle in a pytest subprocess, and caches the base's results."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import pytest

import ampcheck
from ampcheck.checks.verdict import Verdict
from ampcheck.errors import SetupError, UsageError
from ampcheck.files import cache_dir, write_atomically
from ampcheck.gate import watcher
from ampcheck.gate.records import Record, file_of, load, read_record, store, write_record
from ampcheck.gate.renames import adapted_fixes
from ampcheck.gate.trees import Tree
from ampcheck.launch import lines, paddle_build
from ampcheck.launch.gpus import Gpu
from ampcheck.launch.processes import python_command
from ampcheck.own_suite import suite_folder, suite_options
from ampcheck.patches import patching
from ampcheck.report import digest
from ampcheck.settings import Settings

_SOURCE = Path(ampcheck.__file__).parent
_IMPORT = "import paddle"
"""The name of the record that has the lines which run on import."""
_POLL_SECONDS, _SECONDS_TO_STOP = 0.1, 30.0
_OUTPUT_SHOWN = 3000
_CACHES_KEPT = 12
_TESTS_PER_WORKER = 3  # a worker first imports Paddle, which takes as long as that many tests


@dataclass(frozen=True)
class SuiteConfig:
    path: Path
    keyword: str
    settings: Settings
    gpus: Sequence[Gpu]
    workers: int
    """The maximum. A short selection uses fewer."""

    @property
    def is_own(self) -> bool:
        """Whether this is ampcheck's own suite, which takes the working folder's settings."""
        return self.path.is_relative_to(suite_folder())

    @functools.cached_property
    def machine(self) -> str:
        processor = re.findall(r"(?m)^(?:model name|flags).*", Path("/proc/cpuinfo").read_text())
        return _digest([*processor[:2], *sorted({gpu.name for gpu in self.gpus})])

    @functools.cached_property
    def identity(self) -> str:
        """A hash of everything except Paddle that affects a test's result."""
        folder = self.path if self.path.is_dir() else self.path.parent
        files, settings = [*_SOURCE.rglob("*")], None
        if self.is_own:
            files += suite_folder().rglob("*")
            # The tier counts: only the pr tier applies the known bugs' fixes.
            settings = replace(self.settings, results=Path(), device="", chosen=frozenset())
        else:
            files += [*folder.rglob("*.py"), *folder.rglob("*.toml")]
            files += [up / n for up in folder.parents for n in ("pyproject.toml", "conftest.py")]
        kept = sorted(file for file in files if file.is_file() and file.suffix != ".pyc")
        flags = sorted(item for item in os.environ.items() if item[0].startswith("FLAGS_"))
        facts = (sys.version, importlib.metadata.version("numpy"), bool(self.gpus), flags)
        return _digest([repr(facts), repr(settings), *(file.read_bytes() for file in kept)])


class SuiteRunner:
    """Runs the suite on one Paddle, and records the lines run in `watched` (None for all files).

    The suite's fixes are adapted to what `tree` has renamed relative to the Paddle in `origin`.
    """

    def __init__(
        self,
        suite: SuiteConfig,
        tree: Tree,
        origin: Path,
        scratch: Path,
        watched: Sequence[str] | None,
    ) -> None:
        self.suite, self.tree, self._scratch, self._watched = suite, tree, scratch, watched
        self._origin, self._package = origin, tree.lay_out(scratch / "site")
        is_installed = self._package == paddle_build().location
        self._site = "" if is_installed else str(self._package.parent)
        self._imports, self._fixes = scratch / "imports", scratch / "fixes"
        self.base_pauses: dict[str, float] = {}
        self.moved_fixes = adapted_fixes(Tree(origin), tree)
        write_atomically(self._fixes, msgspec.json.encode(self.moved_fixes))

    @property
    def imported(self) -> lines.Lines:
        """The lines that run on import. Known once a test has run."""
        return lines.read_lines(self._imports)

    @contextlib.contextmanager
    def on(self, tree: Tree) -> Iterator["SuiteRunner"]:
        """Yield a runner of the same suite on another Paddle, which records no lines."""
        with tempfile.TemporaryDirectory(dir=self._scratch) as scratch:
            runner = SuiteRunner(self.suite, tree, self._origin, Path(scratch), ())
            runner.base_pauses = self.base_pauses
            yield runner

    def limit_pauses(self, base: Iterable[Record]) -> None:
        """Count a job as hung once it pauses far longer than it did in these records.

        GPUs keep the usual limits, since the first use of a kernel may compile it.
        """
        for record in () if self.suite.gpus else base:
            for job, seconds in record.pauses.items():
                self.base_pauses[job] = max(self.base_pauses.get(job, 0.0), seconds)

    def list_tests(self) -> list[str]:
        with self._pytest(None, ["--collect-only"]) as (process, folder):
            if process.wait() == pytest.ExitCode.NO_TESTS_COLLECTED:
                raise UsageError(f"no test in {self.suite.path} matches -k {self.suite.keyword!r}.")
            if process.returncode:
                raise _failure("cannot collect the suite", folder)
            return load(folder / watcher.LISTING, list[str]) or []

    def run(self, tests: Sequence[str]) -> Generator[Record, None, None]:
        """Yield each record as its test ends. Closing the generator ends the run."""
        if not tests:
            return
        workers = min(self.suite.workers, len(tests) // _TESTS_PER_WORKER)
        waiting = list(tests)
        with self._pytest(list(tests), [f"-n{workers}"] if workers > 1 else []) as (
            process,
            folder,
        ):
            while waiting:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
                has_ended, present = process.returncode is not None, set(folder.iterdir())
                for test in [test for test in waiting if file_of(folder, test) in present]:
                    if record := read_record(folder, test):
                        waiting.remove(test)
                        yield record
                if has_ended and waiting:
                    raise _failure(f"pytest ended before {waiting[0]}", folder)

    def import_error(self) -> str:
        """Return the end of the error output of `import paddle`, or "" if it succeeds."""
        code = "import sys; sys.path[0] = sys.argv[1]; import paddle.distributed"
        command = [sys.executable, "-c", code, str(self._package.parent)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        return (done.stderr[-_OUTPUT_SHOWN:].strip() or "Python crashed") if done.returncode else ""

    @contextlib.contextmanager
    def _pytest(
        self, tests: list[str] | None, options: Sequence[str]
    ) -> Iterator[tuple["subprocess.Popen[bytes]", Path]]:
        suite = self.suite
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        store(folder / "plan", watcher.WatcherPlan(tests, suite.machine, self.base_pauses))
        variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")} | {
            watcher.PLAN: str(folder / "plan"),
            lines.PACKAGE: str(self._package),
            patching.OTHER_EDITS: str(self._fixes),
            lines.OF_IMPORTS: str(self._imports),
            "PYTHONPATH": os.pathsep.join(filter(None, [self._site, os.getenv("PYTHONPATH")])),
        }
        if self._watched is not None:
            variables[lines.ONLY] = "\n".join(self._watched)
        command = [
            *python_command(watcher.__name__, str(os.getpid()), self._site),
            *(str(suite.path), "-q", "-pno:cacheprovider", f"-k={suite.keyword}", *options),
            f"--amp-tier={suite.settings.tier}",
            f"--amp-device={'gpu' if suite.gpus else 'cpu'}",
            f"--amp-results={folder / 'results'}",
            *([*suite_options(), "-o", f"amp_project={Path.cwd()}"] if suite.is_own else []),
        ]
        with (folder / "output").open("wb") as output:
            process = subprocess.Popen(
                command,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            yield process, folder
        finally:
            _stop(process)


class BaseRunner(SuiteRunner):
    """Runs the suite on the base, and caches the records from one run of the gate to the next."""

    def __init__(
        self, suite: SuiteConfig, tree: Tree, scratch: Path, say: Callable[[str], None]
    ) -> None:
        # Lines are recorded only for the built Paddle, since an overlaid base serves one change.
        super().__init__(suite, tree, tree.package, scratch, () if tree.files else None)
        self._say = say
        self.fresh: set[str] = set()
        """The tests that ran in this run."""
        self._cache = _cache_folder(_digest([suite.identity, *_contents(tree)]))

    @property
    def imported(self) -> lines.Lines:
        record = read_record(self._cache, _IMPORT)
        return record.lines if record else {}

    def list_tests(self) -> list[str]:
        suite = self.suite
        file = self._cache / _digest([suite.path.name, suite.keyword, suite.settings.tier])
        if not (tests := load(file, list[str])):
            store(file, tests := super().list_tests())
        return tests

    def cached(self, tests: Iterable[str]) -> dict[str, Record]:
        return {test: record for test in tests if (record := read_record(self._cache, test))}

    def in_tier(self, tier: str) -> "BaseRunner":
        suite = replace(self.suite, settings=replace(self.suite.settings, tier=tier))
        return BaseRunner(suite, self.tree, self._scratch / tier, self._say)

    def for_tree(self, tree: Tree) -> "BaseRunner":
        return BaseRunner(self.suite, tree, Path(tempfile.mkdtemp(dir=self._scratch)), self._say)

    def map(self, leaving_out: Container[str] = ()) -> dict[str, Record]:
        """Return every test's record, running those not cached. An interrupted call can resume."""
        tests = [test for test in self.list_tests() if test not in leaving_out]
        known = self.cached(tests)
        missing = [test for test in tests if test not in known]
        if not (missing or self.imported):  # any test that starts ranks records the imports again
            missing = [test for test in tests if known[test].lines][:1]
        if missing:
            self._say(f"mapping which lines {len(missing)} tests run: once for this Paddle")
            self.refresh(missing)
        return self.cached(tests) if missing else known

    def refresh(self, tests: Sequence[str]) -> None:
        with contextlib.closing(self.run(tests)) as records:
            for number, record in enumerate(records, 1):
                if record.stopped_the_run:
                    raise SetupError(f"the suite cannot run on the base: {last_error(record)}")
                if self._imports.exists() and not self.imported:
                    write_record(Record(_IMPORT, [], super().imported, 0.0), self._cache)
                write_record(record, self._cache)
                self.fresh.add(record.test)
                self._say(f"base {number}/{len(tests)} {describe_briefly(record.verdicts)}")


def describe_briefly(verdicts: Sequence[Verdict]) -> str:
    shown = (digest.problems(verdicts) or verdicts)[0]
    return f"{shown.case}: {shown.verdict}"


def last_error(record: Record) -> str:
    """Return why a test stopped the whole run."""
    findings = [finding for verdict in record.verdicts for finding in verdict.findings]
    return findings[-1].message.removeprefix("ampcheck: ") if findings else "pytest was stopped"


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Stop pytest. Its ranks exit when it does, even if it is killed."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGINT)
        try:
            process.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _failure(what: str, folder: Path) -> SetupError:
    output = (folder / "output").read_text(errors="replace").strip()
    return SetupError(f"{what}. Its last output:\n{output[-_OUTPUT_SHOWN:]}")


def _contents(tree: Tree) -> Iterator[str | bytes]:
    """Yield what identifies a Paddle. Times and paths are left out, so a reinstall matches."""
    for file in sorted(tree.package.rglob("*.py")):
        yield file.read_bytes()
    yield repr([file.stat().st_size for file in sorted(tree.package.glob("*/*.so*"))])
    yield repr(sorted(tree.files.items()))
    yield tree.package.parent.name if tree.package != paddle_build().location else ""


def _cache_folder(name: str) -> Path:
    folder = cache_dir() / "pr" / name
    folder.mkdir(parents=True, exist_ok=True)
    folder.touch()
    # AMPCHECK_CACHE_DIR may name a folder in which the user has a `pr` of their own.
    maps = folder.parent.glob("[0-9a-f]" * len(name))
    by_last_use = sorted(maps, key=lambda other: other.stat().st_mtime)
    for unused in by_last_use[:-_CACHES_KEPT]:
        shutil.rmtree(unused, ignore_errors=True)
    return folder


def _digest(parts: Iterable[str | bytes]) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(os.fsencode(part) + b"\0")
    return hashed.hexdigest()[:24]
