"""The ops and their samples, from table.toml. A sample is the source that a user would write."""

import ast
import functools
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from ampcheck.files import read_toml_as
from ampcheck.record.op_calls import api_of

if TYPE_CHECKING:  # collecting the tests must not load NumPy
    import numpy as np
    from numpy.typing import NDArray


class _Table(TypedDict):
    """table.toml explains each part."""

    sizes: dict[str, dict[str, int]]
    inputs: dict[str, str]
    constant: dict[str, list[str]]
    fp32: dict[str, list[str]]
    ops: dict[str, list[str]]
    out_of_reach: dict[str, list[str]]


_TABLE = read_toml_as(Path(__file__).with_suffix(".toml"), _Table)

GENERATORS = {
    "real": """\
def real(seed, *shape):  # never 0, exact in bfloat16, and all different if there are few
    grid = np.arange(-127, 128, 2) / 64
    return np.random.default_rng(seed).choice(grid, shape, replace=np.prod(shape) > 128)""",
    "ints": """\
def ints(seed, high, *shape):
    return np.random.default_rng(seed).integers(high, size=shape)""",
}
"""Kept as source, so that a reproducer can make the same values as the sweep."""


@dataclass(frozen=True)
class Input:
    name: str
    source: str

    @property
    def values(self) -> "NDArray[np.number]":
        return values_of(self.source)

    @property
    def is_float(self) -> bool:
        return self.values.dtype.kind == "f"

    @property
    def needs_gradient(self) -> bool:
        return self.is_float and self.name not in _TABLE["constant"]["inputs"]

    def dtype(self, precision: str) -> str:
        """At O2 an op gets half tensors, as parameters and activations then are."""
        if not self.is_float:
            return str(self.values.dtype)
        is_half = precision.endswith("O2") and self.name not in _TABLE["fp32"]["inputs"]
        return amp_options(precision)["dtype"] if is_half else "float32"


@dataclass(frozen=True)
class Sample:
    op: str
    text: str
    """The op's arguments, or a colon and a whole expression."""
    is_uneven: bool = False

    @functools.cached_property
    def arguments(self) -> str | None:
        return None if self.text.startswith(":") else self._sized(self.text)

    @functools.cached_property
    def source(self) -> str:
        if self.arguments is None:
            return self._sized(self.text[1:].strip())
        return f"{api_of(self.op).replace('paddle.nn.functional.', 'F.')}({self.arguments})"

    @functools.cached_property
    def inputs(self) -> tuple[Input, ...]:
        nodes = [node for node in ast.walk(ast.parse(self.source)) if isinstance(node, ast.Name)]
        names = dict.fromkeys(node.id for node in sorted(nodes, key=lambda node: node.col_offset))
        return tuple(self._input(name) for name in names if name in _TABLE["inputs"])

    def _input(self, name: str) -> Input:
        seed = zlib.crc32(name.encode()) % 1000
        source = re.sub(r"\b(real|ints)\(", rf"\1({seed}, ", self._sized(_TABLE["inputs"][name]))
        return Input(name, source.replace(", )", ")"))

    def _sized(self, text: str) -> str:
        sizes = _TABLE["sizes"]["uneven" if self.is_uneven else "even"]
        return re.sub(r"\b[ABC]\b", lambda letter: str(sizes[letter[0]]), text)


OPS = _TABLE["ops"]
"""The texts of each op's samples."""
OUT_OF_REACH = {op: why for why, ops in _TABLE["out_of_reach"].items() for op in ops}
"""Kernels with a rule or on an AMP list that no sample runs, and why."""


sample = functools.cache(Sample)
"""Returns the same object for the same arguments, so that each sample is parsed once."""


def amp_options(precision: str) -> dict[str, str]:
    """Return the arguments of `auto_cast` for a precision such as "bf16-O2"."""
    dtype, level = precision.split("-")
    return {"dtype": {"fp16": "float16", "bf16": "bfloat16"}[dtype], "level": level}


@functools.cache
def values_of(source: str) -> "NDArray[np.number]":
    import numpy as np

    names: dict[str, object] = {"np": np}
    exec("\n".join(GENERATORS.values()), names)
    return np.asarray(eval(source, names))


def gradient_source(index: int, shape: tuple[int, ...]) -> str:
    """Return the source of the incoming gradient for an output."""
    return f"real({', '.join(map(str, (index, *shape)))})"
