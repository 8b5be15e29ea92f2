"""Loading targets, finding Paddle, memory limits, channels and ports."""

import socket
import sys

import pytest

from ampcheck.errors import SetupError, UsageError
from ampcheck.launch import environment, limits, load_object, paddle_build
from ampcheck.launch.allocator import with_tcmalloc
from ampcheck.launch.channel import Channel, encode_message
from ampcheck.launch.fork import ForkLauncher
from ampcheck.launch.processes import describe_exit, reserved_port


@pytest.fixture
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if name.startswith(("my_", "json_")):
            del sys.modules[name]


def test_a_file_is_loaded_once_and_can_import_its_neighbours(tmp_path, own_imports):
    folder = tmp_path / "a:b 模型"
    folder.mkdir()
    (folder / "my_neighbour.py").write_text("SIZE = 3")
    (folder / "my_model.py").write_text("import my_neighbour\nthing = object()")
    assert load_object(f"{folder}/my_model.py:my_neighbour.SIZE") == 3
    assert load_object(f"{folder}/my_model.py:thing") is load_object("my_model:thing")


def test_a_file_does_not_replace_a_module_of_its_name(tmp_path, own_imports):
    import json

    (tmp_path / "json.py").write_text("x = 1")
    assert load_object(f"{tmp_path}/json.py:x") == 1
    assert sys.modules["json"] is json


def test_a_modules_own_error_is_not_taken_for_a_wrong_name(tmp_path, own_imports):
    (tmp_path / "my_broken.py").write_text("import a_missing_dependency")
    for spec in (f"{tmp_path}/my_broken.py:x", "my_broken:x"):
        with pytest.raises(ModuleNotFoundError, match="a_missing_dependency"):
            load_object(spec)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("model.py", "must be package.module:name or"),
        (".relative:x", "must be package.module:name or"),
        ("no_such.package:x", "there is no module 'no_such.package'"),
        ("no_such_file.py:x", "there is no file"),
        ("os:nothing", "os defines no 'nothing'"),
    ],
)
def test_a_wrong_spec_is_named(spec, message):
    with pytest.raises(UsageError, match=message):
        load_object(spec)


def test_the_build_matches_what_paddle_reports(launcher, job):
    build = paddle_build()
    assert launcher.run(job("paddle_facts", ranks=1)) == [
        [build.version, build.commit, bool(build.cuda), str(build.location)]
    ]


@pytest.mark.parametrize("version", ["0.0.0", "3.2.0", "3.4.0.dev20260101", "10.0.0"])
def test_new_and_self_built_paddles_are_accepted(paddle_version, version):
    location = paddle_version(version)
    build = paddle_build()
    assert (build.version, build.cuda, build.location) == (version, None, location)


@pytest.mark.parametrize(("version", "message"), [("3.1.1", "too old"), (None, "not a built")])
def test_other_paddles_are_refused(paddle_version, version, message):
    paddle_version(version)
    with pytest.raises(SetupError, match=f"{message}.*pip install"):
        paddle_build()


def test_an_empty_folder_named_paddle_is_not_an_installation(tmp_path, monkeypatch):
    (tmp_path / "paddle").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        with pytest.raises(SetupError, match="Paddle is not installed"):
            paddle_build()


def test_a_containers_memory_limit_counts(tmp_path):
    assert limits.usable_memory(tmp_path) is None
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text("MemTotal: 9 kB\nMemAvailable:   8388608 kB\n")
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/memory.max").write_text("max\n")
    limits.check_memory(8, 1 << 30, tmp_path)
    (tmp_path / "sys/fs/cgroup/memory.max").write_text(f"{2 << 30}\n")
    with pytest.raises(SetupError, match=r"about 8\.0 GB of memory, and 2\.0 GB is available"):
        limits.check_memory(8, 1 << 30, tmp_path)


def test_a_channel_gives_only_whole_messages():
    ours, theirs = socket.socketpair()
    channel, data = Channel(ours), encode_message("a", 1) + encode_message("b", [2])
    with theirs:
        theirs.sendall(data[:-1])
        assert channel.receive_ready() == [("a", 1)]
        theirs.sendall(data[-1:] + data[:3])
    assert channel.receive() == ("b", [2])
    assert channel.receive() is None
    channel.send("to nobody")
    channel.close()


def test_a_reserved_port_is_kept_for_a_server_that_asks_for_it():
    with reserved_port() as port:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
        socket.create_server(("127.0.0.1", port)).close()


def test_a_signal_without_a_name_keeps_its_number():
    assert describe_exit(-40) == "was killed by signal 40"


def test_the_warm_server_is_replaced_when_paddles_flags_change(monkeypatch):
    with ForkLauncher([]) as launcher:
        launcher.warm()
        first = launcher._server
        monkeypatch.setenv("SOMETHING_ELSE", "1")
        launcher.warm()
        assert launcher._server is first
        monkeypatch.setenv("FLAGS_check_nan_inf", "1")
        launcher.warm()
        assert launcher._server is not first
        assert launcher._server.environment == with_tcmalloc(environment.rank_environment("cpu"))
