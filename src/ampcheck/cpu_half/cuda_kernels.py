"""Which half kernels a CUDA build lacks, from cuda_kernels.toml. Never imports Paddle."""

from pathlib import Path
from typing import TypedDict

from ampcheck.files import read_toml_as
from ampcheck.paddle_versions import is_within


class _Missing(TypedDict, total=False):
    ops: list[str]
    dtypes: list[str]
    versions: str


class _Table(TypedDict):
    source: str
    other_on_cuda: list[str]
    missing: list[_Missing]


_TABLE = read_toml_as(Path(__file__).with_suffix(".toml"), _Table)
HALVES = ("float16", "bfloat16")
OTHER_ON_CUDA = _TABLE["other_on_cuda"]


def missing(dtype: str, paddle_version: str) -> set[str]:
    """Return the names of the kernels that have no CUDA version for this half dtype."""
    return {
        op
        for group in _TABLE["missing"]
        if dtype in group["dtypes"] and is_within(paddle_version, group.get("versions", ""))
        for op in group["ops"]
    }


def refusal(op: str, dtype: str) -> str:
    """Return the error for calling a missing kernel."""
    return (
        f"`{op}` has no {dtype} kernel on CUDA, so this call fails on a GPU too (by "
        f"{_TABLE['source']}). Give it float32 tensors; for an optimizer, use level O1 or AdamW."
    )
