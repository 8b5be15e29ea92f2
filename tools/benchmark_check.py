"""Measures `ampcheck check` against the script alone: time, CPU time and peak memory.

Memory is the proportional set size of all processes, which counts each page once. The sum of
resident sizes counts a page again for each forked rank that shares it.

Usage: python tools/benchmark_check.py [--steps N] [MILLIONS_OF_PARAMETERS ...]
"""

import argparse
import contextlib
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

COLUMNS = ("time, s", "CPU time, s", "memory, GB", "sum of resident sizes, GB")
SCRIPT = """
import sys
import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

width, steps = int((float(sys.argv[1]) * 1e6 / 12) ** 0.5), int(sys.argv[2])
mesh = dist.ProcessMesh([0, 1], dim_names=["dp"])
paddle.seed(0)
blocks = [nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(12)]
network = dist.shard_layer(nn.Sequential(*blocks, nn.Linear(width, 4)), mesh)
clip = nn.ClipGradByGlobalNorm(1.0)
optimizer = paddle.optimizer.AdamW(1e-4, parameters=network.parameters(), grad_clip=clip)
optimizer = dist.shard_optimizer(optimizer)
data = np.random.default_rng(0)
for _ in range(steps):
    rows = data.normal(size=(16, width)).astype("float32")
    x, y = (dist.shard_tensor(a, mesh, [dist.Shard(0)]) for a in (rows, rows[:, :4].argmax(1)))
    with paddle.amp.auto_cast(dtype="bfloat16"):
        loss = nn.functional.cross_entropy(network(x), y, reduction="none").mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
"""


def gigabytes(pid: int) -> Iterator[list[float]]:
    """Yield the proportional and the resident memory of a process and each of its descendants."""
    with contextlib.suppress(OSError, KeyError):
        text = Path(f"/proc/{pid}/smaps_rollup").read_text()
        sizes = dict(re.findall(r"(\w+): +(\d+) kB", text))
        yield [int(sizes[name]) * 1024 / 1e9 for name in ("Pss", "Rss")]
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in listing.read_text().split():
                yield from gigabytes(int(child))


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(words: list[str], folder: str) -> list[float]:
    """Run a command, and return a figure for each of `COLUMNS`."""
    started, cpu_before, peaks = time.monotonic(), cpu_seconds(), np.zeros(2)
    command = [sys.executable, "-m", "ampcheck", *words]
    with subprocess.Popen(command, cwd=folder, stdout=sys.stderr) as process:
        while process.poll() is None:
            peaks = np.maximum(peaks, np.sum([*gigabytes(process.pid)], axis=0))
            time.sleep(0.15)
    if process.returncode:
        print(f"ampcheck {words[0]} exited with {process.returncode}", file=sys.stderr)
    return [time.monotonic() - started, cpu_seconds() - cpu_before, *peaks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", nargs="*", type=float, default=[5, 50])
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    print(f"| parameters | {' | '.join(COLUMNS)} |\n{'|--:' * 5}|")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        for millions in arguments.millions:
            steps = str(arguments.steps)
            script = ["--device", "cpu", "train.py", str(millions), steps]
            alone = measure(["launch", *script], folder)
            checked = measure(["check", "--steps", steps, *script], folder)
            cells = [
                f"{ours:.3g} / {theirs:.3g} = {ours / theirs:.2f}"
                for ours, theirs in zip(checked, alone, strict=True)
            ]
            print(f"| {millions:g} million | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
