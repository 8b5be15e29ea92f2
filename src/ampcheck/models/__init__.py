"""The built-in models. Each module defines `model`, and is imported only inside ranks."""

from ampcheck.model import ModelRef

_ANY = "tp pp shardlayer ref64"
_SEQUENCES = f"{_ANY} lazy sp accum recompute ragged dropout schedules"
_LANGUAGE = f"{_SEQUENCES} parallelize static text tied"


def _built_in(name: str, supports: str, always: str = "") -> tuple[str, ModelRef]:
    source = f"ampcheck.models.{name}:model"
    return name, ModelRef(name, source, frozenset(supports.split()), frozenset(always.split()))


MODELS = dict(
    [
        _built_in("mlp", f"{_SEQUENCES} parallelize static"),
        _built_in("llama", _LANGUAGE),
        _built_in("gpt", _LANGUAGE, always="tied"),
        _built_in("qwen", _LANGUAGE),
        _built_in("moe", f"{_SEQUENCES} text submesh"),
        _built_in("resnext", _ANY),
        _built_in("conv3d", f"{_ANY} accum recompute"),
    ]
)
