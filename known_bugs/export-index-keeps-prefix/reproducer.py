"""A merged checkpoint's index and files have different keys. Run on 1 rank."""

import json
import tempfile
from pathlib import Path

import paddle
import paddle.distributed as dist
from paddle.distributed.flex_checkpoint.dcp.load_state_dict import merge_sharded_state_dict
from safetensors.numpy import load_file

with tempfile.TemporaryDirectory() as saved, tempfile.TemporaryDirectory() as merged:
    dist.save_state_dict({"model": {"w": paddle.ones([1])}}, saved)
    merge_sharded_state_dict(saved, merged, prefix="model")
    index = json.loads(Path(merged, "model.safetensors.index.json").read_text())
    for key, file in index["weight_map"].items():
        assert key in load_file(f"{merged}/{file}"), f"{file} has no {key}"
