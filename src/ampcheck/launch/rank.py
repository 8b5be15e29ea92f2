"""The code of a rank: set up Paddle, call the target, report, and wait for the launcher."""

import contextlib
import ctypes
import faulthandler
import importlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterable

from ampcheck.errors import AmpcheckError, UsageError
from ampcheck.launch import contain, lines
from ampcheck.launch.channel import Channel, encode_message
from ampcheck.launch.loading import load_function
from ampcheck.launch.messages import ErrorReport, RankSpec

STACK_SIGNAL = signal.SIGUSR2
_HEARTBEAT_SECONDS = 0.05
_OUR_FRAMES = (__name__, "ampcheck.launch.script", "ampcheck.launch.spawning", "runpy")


class _Connection:
    """This rank's connection to the launcher, which any thread may use."""

    def __init__(self) -> None:
        self.channel: Channel | None = None
        self.lock = threading.Lock()
        self.last_heartbeat = 0.0
        self.number = 0

    def send(self, data: bytes) -> None:
        with self.lock:
            if self.channel:
                self.channel.send_bytes(data)


_connection = _Connection()


def heartbeat(note: str | None = None) -> None:
    """Tell the launcher that this rank is making progress. Outside a rank, do nothing."""
    now = time.monotonic()
    if note is not None or now - _connection.last_heartbeat >= _HEARTBEAT_SECONDS:
        _connection.last_heartbeat = now
        _connection.send(encode_message("heartbeat", note))


def own_number() -> int:
    """Return this rank's number in its job. Unlike Paddle's rank, it differs with `Job.apart`."""
    return _connection.number


def continue_in(pid: int) -> None:
    """Tell the launcher which of this rank's processes to watch for stalls, and to signal."""
    _connection.send(encode_message("moved", pid))


def leave(result: object) -> None:
    """Report `result` and exit at once, skipping the target's `except` and `finally` blocks."""
    _flush_output()
    _connection.send(encode_message("returned", result))
    if _connection.channel:
        _connection.channel.receive()
    os._exit(0)


def import_paddle(device: str, loopback_only: bool, preload: Iterable[str] = ()) -> None:
    with lines.recording_import():
        if device == "cpu":
            from ampcheck import cpu_half

            cpu_half.install(loopback_only=loopback_only)
        import paddle.distributed  # noqa: F401

        for module in preload:
            # A rank that needs a broken module raises again, which fails only its own job.
            with contextlib.suppress(Exception):
                importlib.import_module(module)


def describe_error(error: BaseException) -> ErrorReport:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__") in _OUR_FRAMES:
        frames = frames.tb_next
    stack = [
        [str(frame.f_globals.get("__name__")), frame.f_code.co_name, frame.f_code.co_filename]
        for frame, _ in traceback.walk_tb(frames)
    ]
    report: ErrorReport = {
        "name": _encodable(type(error).__name__),
        "message": _encodable(str(error)),
        "traceback": _encodable("".join(traceback.format_exception(type(error), error, frames))),
        "kind": None,
        "stack": [list(map(_encodable, names)) for names in stack],
    }
    if isinstance(error, AmpcheckError):
        report["kind"] = "usage" if isinstance(error, UsageError) else "setup"
    return report


def _encodable(text: str) -> str:
    """Replace the surrogates that a non-UTF-8 file name leaves, which the codec cannot encode."""
    return text.encode(errors="replace").decode()


def run_job(descriptor: int, output: int, spec: RankSpec) -> None:
    """Run one job, with `descriptor` as the launcher's socket."""
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.set_inheritable(descriptor, False)
    channel = _connection.channel = Channel(socket.socket(fileno=descriptor))
    _connection.number = spec["rank"]
    try:
        message = channel.receive()
        if message and message[0] == "contain":
            address, message = str(message[1]), channel.receive()
            contain.enter(address)
        if message is None:
            return
        _apply_environment(spec)
        # With `chain`, the rank dies after the dump, so the launcher knows when it is complete.
        faulthandler.register(STACK_SIGNAL, file=2, chain=True)
        if not (spec["is_script"] or "paddle" in sys.modules):
            import_paddle(spec["device"], spec["loopback_only"])
        with lines.recording_job():
            if not spec["is_script"]:
                _prepare_paddle(spec)
            result = load_function(os.fsdecode(spec["target"]))(message[1])
        report = encode_message("returned", result)
    except BaseException as error:
        described = describe_error(error)
        with contextlib.suppress(OSError):
            text = described["message"] if described["kind"] else described["traceback"]
            os.write(2, f"{text.rstrip()}\n".encode())
        report = encode_message("raised", described)
    _flush_output()
    _connection.send(report)
    # Wait for the launcher: exiting now would close connections that slower peers still use.
    channel.receive()
    channel.close()


def _apply_environment(spec: RankSpec) -> None:
    """Apply the job's variables, `sys.path` and folder."""
    for name, value in spec["environment"].items():
        if value is None:
            os.environb.pop(name, None)
        else:
            os.environb[name] = value
    sys.path[:] = map(os.fsdecode, spec["path"])
    os.chdir(spec["cwd"])


def _prepare_paddle(spec: RankSpec) -> None:
    import paddle

    from ampcheck.paddle_internals.process import forget_parallel_environment

    # Set these after the import, which installs Paddle's own signal handlers.
    faulthandler.enable(file=2)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Paddle has cached a world size of 1 if a preloaded module asked for its rank.
    forget_parallel_environment()
    gpu = os.environ.get("FLAGS_selected_gpus", "0")  # noqa: SIM112
    paddle.set_device(f"gpu:{gpu}" if spec["device"] == "gpu" else "cpu")
    if spec["ranks"] > 1:
        paddle.distributed.init_parallel_env()
    heartbeat()


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):  # the target may have closed it
            stream.flush()
    ctypes.CDLL(None).fflush(None)
