"""ci/test.sh on a simulated machine: real bash and venv, stand-ins for pip and the system."""

import os
import shutil
import sys
import venv
from pathlib import Path

import pytest

PIP = """
import os, pathlib, shutil, sys, sysconfig
words = sys.argv[1:]
with open(os.environ["LOG"], "a") as log:
    print("pip", *words, file=log)
paddle = pathlib.Path(sysconfig.get_path("purelib"), "paddle")
if "unobtainable" in " ".join(words):
    sys.exit(1)
if words[0] == "download":
    version = words[-1].partition("==")[2] or "0.0.0"
    pathlib.Path(words[words.index("--dest") + 1], f"paddlepaddle-{version}.whl").touch()
elif words[0] == "uninstall":
    shutil.rmtree(paddle, ignore_errors=True)
elif words[-1].endswith(("cpu]", "<4", ".whl")):
    shutil.copytree(os.environ["PADDLE_SOURCE"], paddle)
"""
PYTEST = """
import sys, paddle
if __name__ == "__main__":
    print(paddle.__file__, sys.argv[1:])
    sys.exit(5 if "nothing" in sys.argv else 0)
"""
SITE_PACKAGES = "lib/python{}.{}/site-packages".format(*sys.version_info)


class Machine:
    def __init__(self, folder, checkout, run, write):
        self.folder, self.checkout, self._run, self._write = folder, checkout, run, write
        self.bin = folder / "bin"
        write(folder / "modules/pip.py", PIP)
        write(folder / "modules/pytest.py", PYTEST)
        write(folder / "source/__init__.py", "")
        write(folder / "source/distributed/launch/main.py", "")
        self.command("g++", "")
        self.command("id", "echo 0")
        for name in ("bash", "dirname", "env", "flock", "true"):
            (self.bin / name).symlink_to(shutil.which(name))
        venv.create(folder / "outside", symlinks=True)

    def command(self, name, body):
        self._write(self.bin / name, f"#!/bin/sh\n{body}\n")

    def give_paddle(self, prefix, name, version):
        shutil.copytree(self.folder / "source", prefix / SITE_PACKAGES / "paddle")
        metadata = prefix / SITE_PACKAGES / f"{name}-{version}.dist-info/METADATA"
        self._write(metadata, f"Name: {name}\nVersion: {version}\n")

    def test(self, *arguments, more_path="", **options):
        """Runs ci/test.sh. The result's `calls` are those to pip and apt."""
        log = self._write(self.folder / "log", "")
        result = self._run(
            self.checkout / "ci/test.sh",
            *arguments,
            AMPCHECK_VENV="",
            PATH=f"{self.bin}:{self.folder}/outside/bin",
            PYTHONPATH=f"{self.folder}/modules{more_path}",
            PADDLE_SOURCE=self.folder / "source",
            LOG=log,
            **options,
        )
        result.calls = log.read_text().splitlines()
        assert "Traceback" not in result.stderr
        return result


@pytest.fixture
def machine(tmp_path, checkout, run, write):
    return Machine(tmp_path, checkout, run, write)


@pytest.fixture
def gpu_machine(machine):
    machine.command("nvidia-smi", "echo 'CUDA Version: 12.7'")
    return machine


def test_fresh_machine_gets_the_cpu_wheel_once(machine, checkout):
    first = machine.test("-k", "a and b")
    assert [call.rpartition("[")[2] for call in first.calls] == ["dev,cpu]"]
    assert first.stdout.startswith(f"{checkout}/.venv/")
    assert first.stdout.endswith(" ['-k', 'a and b']\n")
    assert list(checkout.glob(".venv/**/paddle/__pycache__/*.pyc"))

    again = machine.test("nothing", status=5)
    assert (again.calls, again.stderr) == ([], "")

    with (checkout / "pyproject.toml").open("a") as file:
        file.write("# changed\n")
    assert [call.rpartition("[")[2] for call in machine.test().calls] == ["dev]"]


def test_gpu_machine_gets_the_build_for_its_driver(gpu_machine):
    paddle, project = gpu_machine.test().calls
    assert paddle.endswith("/stable/cu126/ paddlepaddle-gpu>=3.2,<4")
    assert project.endswith("[dev]")


def test_unreachable_gpu_index_names_the_alternatives(gpu_machine):
    result = gpu_machine.test(PADDLE_INDEX_URL="file:///unobtainable", status=2)
    assert "PADDLE_WHEEL=paddlepaddle" in result.stderr


@pytest.mark.parametrize("place", ["inside", "outside"])
def test_installed_paddle_is_used_and_left_alone(gpu_machine, checkout, tmp_path, place):
    prefix = checkout / ".venv" if place == "inside" else tmp_path / "outside"
    venv.create(prefix, symlinks=True)
    gpu_machine.give_paddle(prefix, "paddlepaddle_gpu", "0.0.0")
    result = gpu_machine.test()
    assert result.stdout.startswith(f"{prefix}/")
    assert [call.rpartition("[")[2] for call in result.calls] == ["dev]"]


def test_paddle_on_a_relative_pythonpath_gets_what_it_imports(machine, tmp_path):
    shutil.copytree(tmp_path / "source", tmp_path / "my-paddle/paddle")
    result = machine.test(cwd=tmp_path, more_path=":my-paddle")
    (call,) = result.calls
    assert " protobuf<7 " in call
    assert call.endswith("[dev]")
    assert result.stdout.startswith(f"{tmp_path}/my-paddle/")


def test_old_paddle_outside_the_venv_is_ignored(machine, checkout, tmp_path):
    machine.give_paddle(tmp_path / "outside", "paddlepaddle_gpu", "2.6.2")
    result = machine.test()
    assert "2.6.2 is too old" in result.stderr
    assert result.stdout.startswith(f"{checkout}/.venv/")


def test_given_wheel_is_installed_whenever_it_changes(machine, checkout, tmp_path, write):
    machine.give_paddle(tmp_path / "outside", "paddlepaddle", "3.3.1")
    wheel = write(tmp_path / "paddlepaddle-0.0.0.whl", "first build")
    relative = {"cwd": tmp_path, "PADDLE_WHEEL": wheel.name}
    first = machine.test(**relative)
    assert [call.split()[1] for call in first.calls[:3]] == ["download", "uninstall", "install"]
    assert first.stdout.startswith(f"{checkout}/.venv/")
    assert machine.test(**relative).calls == []
    write(wheel, "the second build")
    assert len(machine.test(**relative).calls) == len(first.calls)


@pytest.mark.parametrize(("version", "is_held"), [("3.3.0", True), ("3.3.1", False)])
def test_an_older_release_gets_an_older_protobuf(machine, version, is_held):
    install = machine.test(PADDLE_WHEEL=f"paddlepaddle=={version}").calls[2]
    assert ("protobuf<7" in install) == is_held


@pytest.mark.parametrize("wheel", ["missing.whl", "unobtainable==1"])
def test_mistyped_wheel_removes_nothing(machine, wheel):
    result = machine.test(PADDLE_WHEEL=wheel, status=2)
    assert f"PADDLE_WHEEL={wheel}" in result.stderr.splitlines()[-1]
    assert not any("install" in call.split()[1] for call in result.calls)


def test_paddle_that_cannot_be_imported_is_explained(machine, tmp_path, write):
    write(tmp_path / "source/__init__.py", "raise ImportError('no libgomp.so.1')")
    assert "no libgomp.so.1" in machine.test(status=2).stderr


def test_missing_header_is_installed(machine):
    machine.command("g++", "exit 1")
    machine.command("apt-get", 'echo apt-get "$@" >>"$LOG"')
    update, install, _ = machine.test().calls
    assert (update.split()[1], install.split()[-1]) == ("update", "libffi-dev")


@pytest.mark.parametrize(("manager", "package"), [("apt-get", "g++"), ("dnf", "gcc-c++")])
def test_missing_compiler_is_named_if_it_cannot_be_installed(machine, manager, package):
    (machine.bin / "g++").unlink()
    machine.command("id", "echo 1000")
    machine.command(manager, 'echo ran >>"$LOG"')
    result = machine.test(status=2)
    assert f"Run: sudo {manager} install" in result.stderr
    assert result.stderr.endswith(f" {package}\n")
    assert result.calls == []


@pytest.mark.parametrize(("user", "in_ci", "is_tried"), [(0, "", 1), (9, "true", 1), (9, "", 0)])
def test_tcmalloc_is_tried_once_in_ci_or_as_root_and_may_fail(machine, user, in_ci, is_tried):
    machine.command("grep", "exit 1")
    machine.command("id", f"echo {user}")
    machine.command("sudo", 'shift; exec "$@"')
    machine.command("apt-get", 'echo apt-get "$@" >>"$LOG"; exit 100')
    calls = machine.test(CI=in_ci).calls
    assert sum(call.endswith("libtcmalloc-minimal4") for call in calls) == is_tried
    assert machine.test(CI=in_ci).calls == []


def test_missing_venv_module_is_named(machine, tmp_path, write):
    write(tmp_path / "modules/ensurepip.py", "raise ImportError")
    machine.command("apt-get", "exit 100")
    message = machine.test(status=2).stderr
    assert message.endswith("python{}.{}-venv\n".format(*sys.version_info))


def test_unusable_python_is_named(machine):
    assert "no Python 3.10 or later" in machine.test(PYTHON=Path(os.devnull), status=2).stderr
