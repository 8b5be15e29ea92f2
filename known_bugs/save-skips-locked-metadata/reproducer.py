"""A save writes no metadata if a killed save has left its lock file. Run on 1 rank."""

import tempfile
from pathlib import Path

import paddle
import paddle.distributed as dist

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "0.metadata.lock").touch()  # as a rank leaves it if it is killed while it writes
    dist.save_state_dict({"w": paddle.ones([2])}, folder)
    files = sorted(file.name for file in Path(folder).iterdir())

assert "0.metadata" in files, f"the save has returned, and the folder has only {files}"
