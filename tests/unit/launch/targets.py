"""What the ranks of these tests run. Some meet a real Paddle, and some a stand-in."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist

from ampcheck import errors
from ampcheck.launch import heartbeat


def rank():
    return int(os.environ["PADDLE_TRAINER_ID"])


def echo(payload):
    print(f"out of {rank()}")
    print(f"err of {rank()}", file=sys.stderr)
    return [rank(), payload]


def own_world(_):
    from ampcheck.launch.rank import own_number

    return [own_number(), dist.get_rank(), dist.get_world_size()]


def add_ranks(_=None):
    total = paddle.to_tensor([rank() + 1.0])
    dist.all_reduce(total)
    return total.item()


def train(_):
    """Losses that depend on half precision and on every rank's data."""
    paddle.seed(0)
    layer = paddle.nn.Linear(8, 1)
    optimizer = paddle.optimizer.SGD(0.02, layer.parameters())
    inputs = paddle.to_tensor(np.random.default_rng(rank()).normal(size=(16, 8)).astype("float32"))
    losses = []
    for _ in range(5):
        with paddle.amp.auto_cast(dtype="bfloat16"):
            output = layer(inputs)
        assert output.dtype == paddle.bfloat16
        loss = output.astype("float32").square().mean()
        loss.backward()
        for parameter in layer.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    return {
        "losses": losses,
        "listening": listening(),
        "proxy": os.environ.get("http_proxy"),
        # Paddle decides by these whether it was launched, so both launchers must set the same.
        "variables": sorted(
            name
            for name in os.environ
            if name.startswith(("PADDLE_", "POD_", "COLLECTIVE_"))
            and not name.endswith(("_DIR", "_PATH"))
        ),
    }


def listening(_=None):
    """The addresses of this rank's listening TCP sockets, in /proc's hexadecimal."""
    dist.barrier(dist.new_group(list(range(dist.get_world_size()))))
    own = {os.readlink(fd) for fd in Path("/proc/self/fd").iterdir() if fd.exists()}
    tables = (path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*"))
    rows = (line.split() for table in tables for line in table)
    return sorted({r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in own})


def surroundings(_):
    return {
        "environment": dict(os.environ),
        "cwd": os.getcwd(),
        "path": sys.path,
        "pid": os.getpid(),
        "server": os.getppid(),
        "device": paddle.get_device(),
        "world": dist.get_world_size(),
    }


def go_wrong(how):
    if how == "raise":
        raise KeyError("no such weight")
    if how == "long":
        raise RuntimeError(
            "\nC++ Traceback\n0 f()\n----\nError Message Summary:\n----\nbad shape\n"
            "  (at /paddle/phi/dense_tensor.cc:57)"
        )
    if how == "in backward":
        raise RuntimeError("(External) \n{\n  ==== Error message in backward ====\n  bad shape\n}")
    if how in ("UsageError", "SetupError"):
        raise getattr(errors, how)("a message for the user")
    if how == "timeout":
        raise RuntimeError("Timed out waiting 30000ms for recv operation to complete")
    if how == "segfault":
        ctypes.string_at(0)
    if how == "abort":
        os.abort()
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "exit":
        os._exit(3)
    if how == "server":
        os.kill(os.getppid(), signal.SIGKILL)
    while how == "spin":
        pass
    sleep_for_ever()


def sleep_for_ever():
    time.sleep(3600)


def fail_beside_collective(how):
    add_ranks()
    return go_wrong(how) if rank() == 1 else add_ranks()


def receive_first(_):
    dist.recv(paddle.zeros([1]), 1 - rank())


def fail_by_rank(ways):
    return ways[rank()] and go_wrong(ways[rank()])


def compute_then_add(seconds):
    end = time.monotonic() + seconds * rank()
    while time.monotonic() < end:
        pass
    return add_ranks()


def compute_while_peer_sleeps(payload):
    done, end = Path(payload["marker"]), time.monotonic() + payload["seconds"]
    if rank() == 0:
        with done.open() as pipe:
            return pipe.read()
    while time.monotonic() < end:
        pass
    return done.write_text("done")


def wait_for_busy_child(seconds):
    code = f"import time\nend = time.time() + {seconds}\nwhile time.time() < end: pass"
    return subprocess.call([sys.executable, "-S", "-c", code])


def doze_and_beat(beats):
    for beat in range(beats):
        time.sleep(0.1)
        heartbeat(f"beat {beat}" if beat < 2 else None)


def leave_a_child(then):
    child = subprocess.Popen(["sleep", "3600"])
    heartbeat(f"{os.getpid()} {child.pid}")
    return then and go_wrong(then)


def unencodable(_):
    return object()


def paddle_facts(_):
    version = paddle.version
    return [version.full_version, version.commit, paddle.is_compiled_with_cuda(), *paddle.__path__]
