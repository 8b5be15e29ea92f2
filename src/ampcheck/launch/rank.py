"""The life of one rank: prepare Paddle, call the target, report, and wait to be dismissed."""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from typing import Any

from ampcheck.errors import AmpcheckError, UsageError
from ampcheck.launch import contain, lines
from ampcheck.launch.channel import Channel, frame
from ampcheck.launch.loading import load_object

STACK_SIGNAL = signal.SIGUSR2
_SECONDS_BETWEEN_BEATS = 0.05
_OUR_FRAMES = (__name__, "ampcheck.launch.script", "runpy")


class _Pulse:
    def __init__(self) -> None:
        self.channel: Channel | None = None
        self.lock = threading.Lock()
        self.last = 0.0
        self.number = 0

    def send(self, data: bytes) -> None:
        with self.lock:
            if self.channel:
                self.channel.send_frame(data)


_pulse = _Pulse()
_servers_variables: dict[bytes, bytes | None] = {}
_early_error: Exception | None = None


def heartbeat(note: str | None = None) -> None:
    """Tell the launcher that this rank is getting on. Outside a rank it does nothing."""
    now = time.monotonic()
    if note is not None or now - _pulse.last >= _SECONDS_BETWEEN_BEATS:
        _pulse.last = now
        _pulse.send(frame("beat", note))


def own_number() -> int:
    """This rank's number in its job, even where the ranks run apart."""
    return _pulse.number


def leave(result: Any) -> None:
    """Return `result` from anywhere inside the target, none of whose handlers then run."""
    _flush_output()
    _pulse.send(frame("returned", result))
    if _pulse.channel:
        _pulse.channel.receive()
    os._exit(0)


def import_paddle(device: str, loopback_only: bool, preload: Iterable[str] = ()) -> None:
    with lines.noting_import():
        if device == "cpu":
            from ampcheck import cpu_half

            cpu_half.install(loopback_only=loopback_only)
        import paddle.distributed  # noqa: F401

        for module in preload:
            # A rank that needs the module meets the same error, and fails only its own job.
            with contextlib.suppress(Exception):
                importlib.import_module(module)


def describe_error(error: BaseException) -> dict[str, Any]:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__") in _OUR_FRAMES:
        frames = frames.tb_next
    text = {
        "name": type(error).__name__,
        "message": str(error),
        "traceback": "".join(traceback.format_exception(type(error), error, frames)),
    }
    blame = None
    if isinstance(error, AmpcheckError):
        blame = "usage" if isinstance(error, UsageError) else "setup"
    stack = [
        [str(at.f_globals.get("__name__")), at.f_code.co_name, at.f_code.co_filename]
        for at, _ in traceback.walk_tb(frames)
    ]
    return {key: _encodable(value) for key, value in text.items()} | {
        "blame": blame,
        "stack": [list(map(_encodable, names)) for names in stack],
    }


def _encodable(text: str) -> str:
    """A file name that is not UTF-8 leaves surrogates, which the codec refuses."""
    return text.encode(errors="replace").decode()


def prepare_ahead(like: dict[str, Any]) -> None:
    """Import what the job will need. If that fails, the job is told so."""
    global _early_error
    try:
        _adopt_surroundings(like)
        import_paddle(like["device"], like["loopback_only"], like["preload"])
    except Exception as error:
        _early_error = error


def write_output_to(descriptor: int) -> None:
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def live(descriptor: int, output: int, order: dict[str, Any]) -> bool:
    """Run one job, talking to its launcher through `descriptor`. True if the target returned."""
    write_output_to(output)
    os.close(output)
    os.set_inheritable(descriptor, False)
    channel = _pulse.channel = Channel(socket.socket(fileno=descriptor))
    _pulse.number, has_returned = order["rank"], False
    try:
        message = channel.receive()
        if message and message[0] == "contain":
            address, message = message[1], channel.receive()
            contain.enter(address)
        if message is None:
            return False
        if _early_error:
            raise _early_error
        _adopt_surroundings(order)
        # `chain` ends the rank once its stack is written, so the launcher knows that it has all.
        faulthandler.register(STACK_SIGNAL, file=2, chain=True)
        if not (order["is_script"] or "paddle" in sys.modules):
            import_paddle(order["device"], order["loopback_only"])
        with lines.noting_job():
            if not order["is_script"]:
                _prepare_paddle(order)
            result = load_object(os.fsdecode(order["target"]))(message[1])
        report, has_returned = frame("returned", result), True
    except BaseException as error:
        described = describe_error(error)
        with contextlib.suppress(OSError):
            text = described["message" if described["blame"] else "traceback"]
            os.write(2, f"{text.rstrip()}\n".encode())
        report = frame("raised", described)
    _flush_output()
    _pulse.send(report)
    # To leave now would break the connections, and the store, that slower peers still use.
    channel.receive()
    channel.close()
    return has_returned


def free_memory(device: str) -> None:
    """Another job may borrow this GPU while the rank waits."""
    gc.collect()
    if device == "gpu":
        sys.modules["paddle"].device.cuda.empty_cache()


def _adopt_surroundings(order: dict[str, Any]) -> None:
    """An order's variables are changes to the server's, so those of an earlier order are undone."""
    for name, value in (_servers_variables | order["environment"]).items():
        _servers_variables.setdefault(name, os.environb.get(name))
        if value is None:
            os.environb.pop(name, None)
        else:
            os.environb[name] = value
    sys.path[:] = map(os.fsdecode, order["path"])
    os.chdir(order["cwd"])


def _prepare_paddle(order: dict[str, Any]) -> None:
    import paddle

    from ampcheck import paddle_internals

    # After the import, which installs Paddle's own handlers.
    faulthandler.enable(file=2)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # A preloaded module that asked for its rank has left a world of one cached here.
    paddle_internals.forget_parallel_environment()
    gpu = os.environ.get("FLAGS_selected_gpus", "0")  # noqa: SIM112
    paddle.set_device(f"gpu:{gpu}" if order["device"] == "gpu" else "cpu")
    if order["ranks"] > 1:
        paddle.distributed.init_parallel_env()
    heartbeat()


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):  # the target may have closed it
            stream.flush()
    ctypes.CDLL(None).fflush(None)
