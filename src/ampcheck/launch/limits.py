"""Refuses a job that cannot fit in memory, before it starts."""

import contextlib
import re
from pathlib import Path

from ampcheck.errors import SetupError

# A rank's private memory. A forked rank shares Paddle's pages with the server.
FORKED_RANK_BYTES = 40 << 20
FRESH_RANK_BYTES = 300 << 20


def check_memory(ranks: int, bytes_per_rank: int, root: Path = Path("/")) -> None:
    needed, usable = ranks * bytes_per_rank, usable_memory(root)
    if usable is not None and needed > usable:
        raise SetupError(
            f"ranks={ranks} would need about {needed / 2**30:.1f} GB of memory, and "
            f"{usable / 2**30:.1f} GB is available. Use fewer ranks or a smaller model."
        )


def usable_memory(root: Path = Path("/")) -> int | None:
    """Return the machine's available bytes, or its container's limit if that is less."""
    sizes = []
    for name, pattern, unit in (
        ("proc/meminfo", r"MemAvailable:\s*(\d+)", 1024),
        ("sys/fs/cgroup/memory.max", r"(\d+)", 1),
        ("sys/fs/cgroup/memory/memory.limit_in_bytes", r"(\d+)", 1),
    ):
        with contextlib.suppress(OSError):
            if found := re.search(pattern, (root / name).read_text()):
                sizes.append(int(found[1]) * unit)
    return min(sizes, default=None)
