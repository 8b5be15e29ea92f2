"""The real compiler, on a stand-in Paddle and a one-line source."""

import ctypes
import multiprocessing
import os
import select
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from ampcheck.cpu_half import build, native
from ampcheck.errors import SetupError

ANSWER = 'extern "C" int answer() { return 42; }\n'


@pytest.fixture(scope="module")
def empty_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "empty.so"
    subprocess.run(["g++", "-shared", "-x", "c++", os.devnull, "-o", path], check=True)
    return path.read_bytes()


class Workshop:
    def __init__(self, folder):
        self.paddle, self.cache = folder / "paddle", folder / "cache"
        self.source, self.compiler = folder / "csrc" / "answer.cc", folder / "c++"
        self._calls = folder / "c++.calls"

    def compile_with(self, command):
        self.compiler.write_text(f'#!/bin/sh\necho "$*" >> "$0.calls"\n{command}\n')
        self.compiler.chmod(0o700)

    @property
    def builds(self):
        return self._calls.read_text().count("-shared")


@pytest.fixture
def shop(tmp_path, monkeypatch, empty_library):
    shop = Workshop(tmp_path / "我的 folder")
    for name in build._PADDLE_LIBRARIES:
        (shop.paddle / name).parent.mkdir(parents=True, exist_ok=True)
        (shop.paddle / name).write_bytes(empty_library)
    shop.source.parent.mkdir()
    shop.source.write_text(ANSWER)
    shop.compile_with('exec g++ "$@"')
    monkeypatch.setenv("CXX", f"'{shop.compiler}'")
    monkeypatch.setenv("AMPCHECK_CACHE_DIR", str(shop.cache))
    monkeypatch.setattr(build, "SOURCES", shop.source.parent)
    monkeypatch.setattr(build, "paddle_root", lambda: shop.paddle)
    return shop


def test_cold_builds_at_once_compile_once(shop):
    with ThreadPoolExecutor(4) as pool:
        (library,) = set(pool.map(lambda _: build.build_library(), range(4)))
    assert ctypes.CDLL(str(library)).answer() == 42
    assert build.build_library() == library
    assert shop.builds == 1


def test_a_new_source_header_or_wheel_gives_a_new_library(shop):
    libraries = {build.build_library()}
    for changed in (shop.source, shop.source.with_suffix(".h"), shop.paddle / "libs/libcommon.so"):
        with changed.open("ab") as file:
            file.write(b"// changed\n")
        libraries.add(build.build_library())
    assert len(libraries) == shop.builds == 4


@pytest.mark.parametrize("damage", ["truncated", "no checksum"])
def test_a_damaged_cache_is_rebuilt(shop, damage):
    library = build.build_library()
    if damage == "truncated":
        library.write_bytes(library.read_bytes()[:100])
    else:
        library.with_name(f"{library.name}.sha256").unlink()
    assert ctypes.CDLL(str(build.build_library())).answer() == 42
    assert shop.builds == 2


def test_a_failed_compile_gives_its_first_error_and_leaves_no_library(shop):
    shop.source.write_text("int answer() { return renamed_in_paddle; }\n")
    with pytest.raises(SetupError, match=r"cannot compile.*renamed_in_paddle.*all messages"):
        build.build_library()
    assert sorted(
        path.suffix for path in (shop.cache / "cpu_half").iterdir() if path.suffix != ".lock"
    ) == [".log"]


@pytest.mark.parametrize(
    ("compiler", "message"),
    [
        ("exit 1", r"ffi\.h is missing.*install"),
        ('[ "$1" = -E ] || { echo "No space left on device" >&2; exit 1; }', "Free some space"),
        (None, r"compiler.*is missing.*install"),
    ],
    ids=["no header", "full disk", "no compiler"],
)
def test_what_keeps_it_from_building_is_named(shop, compiler, message):
    if compiler:
        shop.compile_with(compiler)
    else:
        shop.compiler.unlink()
    with pytest.raises(SetupError, match=message):
        build.build_library()


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL, signal.SIGINT])
def test_a_build_that_is_ended_leaves_no_compiler_running(shop, tmp_path, ending):
    os.mkfifo(tmp_path / "alive")
    # As g++ does, it leaves the work to a child. That holds the pipe open while it lives.
    shop.compile_with(f'[ "$1" = -E ] || {{ sleep 300 > "{tmp_path}/alive" & wait; }}')
    builder = multiprocessing.get_context("fork").Process(target=build.build_library)
    builder.start()
    with (tmp_path / "alive").open("rb") as alive:
        os.kill(builder.pid, ending)
        builder.join()
        assert select.select([alive], [], [], 60)[0], "the compiler's child is still running"
    shop.compile_with('exec g++ "$@"')
    assert not list(build.build_library().parent.glob("scratch-*"))


def test_a_paddle_without_a_needed_library_is_named(shop):
    (shop.paddle / "libs/libphi_core.so").unlink()
    with pytest.raises(SetupError, match=r"has no libs/libphi_core\.so"):
        build.build_library()


def test_a_paddle_without_a_needed_function_is_named(shop):
    shop.source.write_text('extern "C" int removed();\nint answer() { return removed(); }\n')
    with pytest.raises(SetupError, match=r"cannot run on the Paddle.*undefined symbol: removed"):
        native.library.__wrapped__()
