"""The life of one rank: prepare Paddle, call the target, report, and wait to be dismissed."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from typing import Any

from ampcheck.errors import AmpcheckError, UsageError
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

    def send(self, data: bytes) -> None:
        with self.lock:
            if self.channel:
                self.channel.send_frame(data)


_pulse = _Pulse()


def heartbeat(note: str | None = None) -> None:
    """Tell the launcher that this rank is getting on. Outside a rank it does nothing."""
    now = time.monotonic()
    if note is not None or now - _pulse.last >= _SECONDS_BETWEEN_BEATS:
        _pulse.last = now
        _pulse.send(frame("beat", note))


def import_paddle(device: str, loopback_only: bool) -> None:
    if device == "cpu":
        from ampcheck import cpu_half

        cpu_half.install(loopback_only=loopback_only)
    import paddle.distributed  # noqa: F401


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


def live(channel: Channel, order: dict[str, Any]) -> None:
    _pulse.channel = channel
    try:
        message = channel.receive()
        if message is None:
            return
        _adopt_surroundings(order)
        # `chain` ends the rank once its stack is written, so the launcher knows that it has all.
        faulthandler.register(STACK_SIGNAL, file=2, chain=True)
        if not order["is_script"]:
            _prepare_paddle(order)
        target = load_object(os.fsdecode(order["target"]))
        report = frame("returned", target(message[1]))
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


def _adopt_surroundings(order: dict[str, Any]) -> None:
    for name, value in order["environment"].items():
        if value is None:
            os.environb.pop(name, None)
        else:
            os.environb[name] = value
    sys.path[:] = map(os.fsdecode, order["path"])
    os.chdir(order["cwd"])


def _prepare_paddle(order: dict[str, Any]) -> None:
    if "paddle" not in sys.modules:
        import_paddle(order["device"], order["loopback_only"])
    import paddle

    # After the import, which installs Paddle's own handlers.
    faulthandler.enable(file=2)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # A preloaded module that asked for its rank has left a world of one cached here.
    paddle.distributed.parallel._global_parallel_env = None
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
