"""Generates an op's trials: its samples, under various placements, meshes and precisions."""

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import NamedTuple

from ampcheck.ops import table
from ampcheck.ops.table import Input, Sample
from ampcheck.record.op_calls import OpCall, Placed

PRECISIONS = ("fp32", "fp16-O1", "fp16-O2", "bf16-O1", "bf16-O2")
LIKE_OUTPUT = "="
"""The incoming gradient is placed as the output is, but never partial, as from a loss."""

Axis = tuple[str, ...]
"""The placement of each input along one axis of the mesh, and last the incoming gradient's."""


class TrialCounts(NamedTuple):
    """How many of each kind of trial a sample gets. It always gets every single placement."""

    mixed: int
    """With a random placement for each input."""
    uneven: int
    """With sizes that the ranks do not divide."""
    square: int
    """On a 2 x 2 mesh."""
    half: int
    """In each AMP precision."""


TRIAL_COUNTS = {"pr": TrialCounts(2, 2, 1, 1), "full": TrialCounts(16, 10, 8, 4)}


@dataclass(frozen=True)
class OpTrial:
    sample: Sample
    axes: tuple[Axis, ...]
    precision: str = "fp32"

    @property
    def name(self) -> str:
        """Unique in its op, as "x, y|S0 R =|fp32". The last placement is the gradient's."""
        axes = ", ".join(map(" ".join, self.axes))
        name = f"{self.sample.text}|{axes}|{self.precision}"
        return f"{name}|uneven" if self.sample.is_uneven else name

    @property
    def test(self) -> str:
        return self.sample.op

    @property
    def needs(self) -> tuple[str, ...]:
        words = {"bfloat16": "bf16", "flash_": "flash attention"}
        extras = (need for word, need in words.items() if word in self.sample.source)
        return self.precision.partition("-")[0], *extras

    @property
    def ranks(self) -> int:
        return 1 << len(self.axes)

    @property
    def placements(self) -> dict[str, tuple[str, ...]]:
        names = (tensor.name for tensor in self.sample.inputs)
        return dict(zip(names, zip(*self.axes, strict=True), strict=False))

    @property
    def gradient(self) -> tuple[str, ...]:
        return tuple(axis[-1] for axis in self.axes)

    @functools.cached_property
    def call(self) -> OpCall:
        sample, mesh = self.sample, (2,) * len(self.axes)
        tensors = {
            tensor.name: Placed(tensor.values.shape, placements, mesh)
            for tensor, placements in zip(sample.inputs, self.placements.values(), strict=True)
        }
        gradient = self.gradient if set(self.gradient) != {LIKE_OUTPUT} else ()
        if sample.arguments is None:
            return OpCall(sample.op, [*tensors.values()], {}, gradient, sample.source)
        arguments, named = eval(_capturing(sample.arguments), {}, tensors)
        return OpCall(sample.op, arguments, named, gradient)

    @property
    def size(self) -> tuple[int, ...]:
        """Orders trials from the simplest up."""
        placed = sum(word not in ("R", LIKE_OUTPUT) for axis in self.axes for word in axis)
        return self.ranks, self.sample.is_uneven, placed, PRECISIONS.index(self.precision)

    def to_payload(self) -> "OpTrial":
        return self


@functools.cache
def _capturing(arguments: str) -> CodeType:
    """Compile an expression that returns a call's positional and named arguments."""
    return compile(f"(lambda *given, **named: (given, named))({arguments})", "<sample>", "eval")


def trials_of(op: str, tier: str) -> list[OpTrial]:
    """Return the op's trials, which never vary. The pr tier's are a subset of the full tier's."""
    found = (_of_sample(op, text, TRIAL_COUNTS[tier]) for text in table.OPS[op])
    return list(dict.fromkeys(itertools.chain.from_iterable(found)))


def _of_sample(op: str, text: str, counts: TrialCounts) -> Iterator[OpTrial]:
    even, uneven = table.sample(op, text), table.sample(op, text, True)

    def some(items: Sequence[Axis], count: int, purpose: str) -> list[Axis]:
        order = list(items)
        random.Random(f"{op} {text} {purpose}").shuffle(order)
        return order[:count]

    options = [*map(_placements_of, even.inputs), _gradient_placements(even)]
    plain = tuple(words[0] for words in options)
    singles = [
        (*plain[:at], word, *plain[at + 1 :])
        for at, words in enumerate(options)
        for word in words[1:]
    ]
    shared = dict.fromkeys(word for words in options[:-1] for word in words[1:])
    alike = [
        (*(word if word in words else "R" for words in options[:-1]), LIKE_OUTPUT)
        for word in shared
    ]
    basic = list(dict.fromkeys([*alike, *singles]))
    draw = random.Random(f"{op} {text}")
    mixed = [tuple(map(draw.choice, options)) for _ in range(TRIAL_COUNTS["full"].mixed)]
    yield from (OpTrial(even, (axis,)) for axis in [plain, *basic, *mixed[: counts.mixed]])

    split = [axis for axis in basic if any(word[0] == "S" for word in axis)]
    yield from (OpTrial(uneven, (axis,)) for axis in some(split, counts.uneven, "uneven"))

    pairs = ((draw.choice(basic), draw.choice(basic)) for _ in range(50) if basic)
    square = (OpTrial(even, pair) for pair in pairs if not _splits_a_dim_twice(*pair))
    for number, trial in enumerate(itertools.islice(square, counts.square)):
        yield trial
        if number % 4 == 3:
            yield replace(trial, sample=uneven)
            yield replace(trial, precision=PRECISIONS[1 + number // 4 % 2 * 3])

    if any(tensor.is_float for tensor in even.inputs):
        for precision in PRECISIONS[1:]:
            chosen = some(basic, counts.half, precision)
            yield from (OpTrial(even, (axis,), precision) for axis in chosen)


def _placements_of(tensor: Input) -> list[str]:
    shards = [f"S{dim}" for dim, size in enumerate(tensor.values.shape) if size > 1]
    return ["R", *shards, *(("Psum", "Pavg") if tensor.is_float else ())]


def _gradient_placements(sample: Sample) -> list[str]:
    """List the incoming gradient's placements. A dim that the output lacks means its last."""
    if not any(tensor.needs_gradient for tensor in sample.inputs):
        return [LIKE_OUTPUT]
    dims = max(2, *(tensor.values.ndim for tensor in sample.inputs))
    return [LIKE_OUTPUT, "R", *(f"S{dim}" for dim in range(dims)), "Psum"]


def _splits_a_dim_twice(first: Axis, second: Axis) -> bool:
    return any(word == other and word[0] == "S" for word, other in zip(first, second, strict=True))


def gradient_placements(
    wanted: Sequence[str], output: Sequence[str], shape: Sequence[int]
) -> tuple[str, ...]:
    """Adapt a trial's placements of the incoming gradient to an output of this shape."""
    words: list[str] = []
    for word, own in zip(wanted, output, strict=True):
        if word == LIKE_OUTPUT:
            word = own if own[0] == "S" else "R"
        if word[0] == "S":
            dim = min(int(word[1:]), len(shape) - 1)
            word = f"S{dim}" if dim >= 0 and shape[dim] > 1 and f"S{dim}" not in words else "R"
        words.append(word)
    return tuple(words)
