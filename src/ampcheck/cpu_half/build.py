"""Compiles csrc/ against the installed Paddle wheel, once. Never imports Paddle."""

import contextlib
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from ampcheck import files
from ampcheck.errors import SetupError

SOURCES = Path(__file__).parent / "csrc"

_FLAGS = [
    *("-std=c++17", "-O2", "-w", "-fPIC"),
    "-fvisibility-inlines-hidden",  # or Paddle would call our copies of its inline functions
    # The wheels are built with these. The first changes the layout of their classes.
    *("-DPADDLE_WITH_CUSTOM_DEVICE", "-DPADDLE_WITH_GLOO"),
]
# Only the first is linked. It loads the others in the same order as `import paddle`. If libphi_core
# came first, libpaddle would use its copies of shared templates, some of which need AVX-512.
_PADDLE_LIBRARIES = ["base/libpaddle.so", "libs/libphi_core.so", "libs/libcommon.so"]
# A shell script that runs its arguments, and kills their process group when its stdin closes.
_KILL_WITH_PARENT = (
    'exec 3<&0; { read -r _ <&3; kill -KILL 0; } >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
)


def build_library() -> Path:
    """Return the library for the installed Paddle. Compile it unless the cache has it intact."""
    paddle = paddle_root()
    library = files.cache_dir() / "cpu_half" / f"{_cache_key(paddle)}.so"
    if _is_intact(library):
        return library

    import filelock  # slow to import, and needed only to build

    try:
        library.parent.mkdir(exist_ok=True)
        with filelock.FileLock(library.parent / "build.lock"):
            if not _is_intact(library):
                _build(paddle, library)
    except OSError as error:
        raise _cannot_write(library.parent, error.strerror or str(error)) from error
    return library


def missing_build_tools() -> list[str]:
    """Return a message for each missing build tool, with the command that installs it."""
    compiler = _compiler()
    if not shutil.which(compiler[0]):
        return [
            f"the C++ compiler {compiler[0]!r} is missing, and CPU ranks need one. Install it: "
            + install_command(apt="g++ libffi-dev", dnf="gcc-c++ libffi-devel")
        ]
    probe = subprocess.run(
        [*compiler, "-E", "-x", "c++", "-"], input=b"#include <ffi.h>\n", capture_output=True
    )
    if probe.returncode:
        return [
            "libffi's header ffi.h is missing, and CPU ranks need it. Install it: "
            + install_command(apt="libffi-dev", dnf="libffi-devel")
        ]
    return []


def paddle_root() -> Path:
    spec = importlib.util.find_spec("paddle")
    if spec is None or not spec.origin:
        raise SetupError("Paddle is not installed. Install it: pip install 'ampcheck[cpu]'")
    # `ampcheck pr` patches a tree of symlinks to Paddle. Resolve them to reuse the cached library.
    linked = Path(spec.origin).parent / _PADDLE_LIBRARIES[0]
    return (linked.resolve() if linked.exists() else linked).parents[1]


def _cache_key(paddle: Path) -> str:
    """Return a digest of everything that the library depends on."""
    parts = [*_compiler(), *_FLAGS, str(paddle)]
    for name in _PADDLE_LIBRARIES:
        try:
            status = (paddle / name).stat()
        except OSError as error:
            raise SetupError(
                f"the Paddle in {paddle} has no {name}, which CPU ranks link against. "
                "Install a Paddle 3.x wheel: pip install 'ampcheck[cpu]'"
            ) from error
        parts.append(f"{status.st_size} {status.st_mtime_ns}")
    sources = sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cc")])
    parts += [source.read_text("utf-8") for source in sources]
    return hashlib.sha256(os.fsencode("\0".join(parts))).hexdigest()[:20]


def _build(paddle: Path, library: Path) -> None:
    if problems := missing_build_tools():
        raise SetupError(problems[0])
    # One translation unit, since reading Paddle's headers takes longer than any of our files.
    arguments = [*_FLAGS, f"-I{paddle / 'include'}", "-shared"]
    for source in sorted(SOURCES.glob("*.cc")):
        arguments += ["-include", str(source)]
    linked = paddle / _PADDLE_LIBRARIES[0]
    arguments += ["-x", "c++", os.devnull, "-x", "none", "-Wl,--no-as-needed"]
    arguments += [f"-L{linked.parent}", f"-l:{linked.name}", "-lffi", "-ldl", "-pthread"]
    # DT_RPATH, unlike DT_RUNPATH, also finds the libraries that Paddle's own need.
    arguments += ["-Wl,--disable-new-dtags"]
    for folder in (linked.parent, paddle / "libs"):
        arguments += ["-Xlinker", f"-rpath={folder}"]
    _compile(library, arguments)


def _compile(target: Path, arguments: list[str]) -> None:
    """Run the compiler, and keep its output as `target` beside a checksum."""
    for abandoned in target.parent.glob("scratch-*"):  # by a build that was killed
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=target.parent) as scratch:
        output = Path(scratch, "output")
        done = _run_supervised([*_compiler(), *arguments, "-o", str(output)], scratch)
        if done.returncode:
            raise _compile_error(target, done.stderr.decode(errors="replace"))
        files.write_atomically(_checksum_file(target), _checksum(output))
        output.replace(target)


def _run_supervised(command: list[str], scratch: str) -> subprocess.CompletedProcess[bytes]:
    """Run a command whose processes all end with this one, even if this one is killed."""
    read_end, write_end = os.pipe()
    try:
        return subprocess.run(
            ["sh", "-c", _KILL_WITH_PARENT, "sh", *command],
            stdin=read_end,
            capture_output=True,
            start_new_session=True,
            env={**os.environ, "LC_ALL": "C", "TMPDIR": scratch},
        )
    finally:
        os.close(read_end)
        os.close(write_end)


def _compile_error(target: Path, messages: str) -> SetupError:
    for cause in ("No space left on device", "Disk quota exceeded"):
        if cause in messages:
            return _cannot_write(target.parent, cause)
    log = target.with_suffix(".log")
    files.write_atomically(log, messages)
    lines = messages.splitlines() or ["the compiler printed nothing"]
    first = next((line for line in lines if "error" in line), lines[0])
    return SetupError(
        f"cannot compile the half-precision library for CPU ranks against {paddle_root()}: "
        f"{first.strip()[:300]} (all messages: {log}). It needs a C++17 compiler, which CXX can "
        "name, and a Paddle whose C++ headers it knows: pip install paddlepaddle==3.3.1"
    )


def _cannot_write(folder: Path, cause: str) -> SetupError:
    return SetupError(
        f"cannot build in {folder}: {cause}. Free some space there, or choose another folder: "
        "export AMPCHECK_CACHE_DIR=/some/folder"
    )


def _is_intact(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return _checksum_file(path).read_bytes() == _checksum(path)
    return False


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _checksum_file(path: Path) -> Path:
    return path.with_name(path.name + ".sha256")


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["g++"]


def install_command(*, apt: str, dnf: str) -> str:
    for manager in ("dnf", "yum"):
        if shutil.which(manager):
            return f"sudo {manager} install {dnf}"
    return f"sudo apt-get install {apt}"
