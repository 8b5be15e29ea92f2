"""Measures `ampcheck check` against the script alone: time, CPU time and peak memory.

Usage: python tools/benchmark_check.py [--steps N] [MILLIONS_OF_PARAMETERS ...]
"""

import argparse
import contextlib
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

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


def resident_bytes(pid: int) -> Iterator[int]:
    """Return the resident memory of a process and each of its descendants."""
    with contextlib.suppress(OSError):
        yield int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in listing.read_text().split():
                yield from resident_bytes(int(child))


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(words: list[str], folder: str) -> tuple[float, float, float]:
    """Run a command, and return its seconds, CPU seconds and peak gigabytes, over all processes."""
    started, cpu_before, peak = time.monotonic(), cpu_seconds(), 0
    command = [sys.executable, "-m", "ampcheck", *words]
    with subprocess.Popen(command, cwd=folder, stdout=sys.stderr) as process:
        while process.poll() is None:
            peak = max(peak, sum(resident_bytes(process.pid)))
            time.sleep(0.05)
    if process.returncode:
        print(f"ampcheck {words[0]} exited with {process.returncode}", file=sys.stderr)
    return time.monotonic() - started, cpu_seconds() - cpu_before, peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", nargs="*", type=float, default=[5, 50])
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    print("| parameters | script alone | `ampcheck check` | time | CPU time | memory |")
    print("|--:" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        for millions in arguments.millions:
            steps = str(arguments.steps)
            script = ["--device", "cpu", "train.py", str(millions), steps]
            alone = measure(["launch", *script], folder)
            checked = measure(["check", "--steps", steps, *script], folder)
            cells = [
                "{:.0f} s, {:.0f} s of CPU, {:.2f} GB".format(*run) for run in (alone, checked)
            ]
            cells += [
                f"{ours / theirs:.2f} times" for ours, theirs in zip(checked, alone, strict=True)
            ]
            print(f"| {millions:g} million | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
