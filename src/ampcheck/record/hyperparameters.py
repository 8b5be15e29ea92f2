"""The settings read from the live optimizers, scaler and auto_cast, as plain data."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Clip:
    """A gradient clip. Parameters with equal clips share one global norm."""

    kind: str
    """"global_norm", "norm", "value", or the name of a class that ampcheck does not know."""
    limit: float = 0.0
    low: float = 0.0
    """The lower limit of a clip by value."""
    group: int = 0
    """Paddle clips the gradients of each optimizer and each parameter group separately."""
    epsilon: float = 0.0
    """What fleet's clip adds to the norm."""


@dataclass
class UpdateRule:
    """An optimizer's settings for one parameter."""

    kind: str
    """"adamw", "adam", "sgd", "momentum", "lamb", or another class's name in lower case."""
    optimizer: int = 0
    settings: dict[str, float] = field(default_factory=dict)
    """By the constructor's names, such as "beta1". "l2" is the decay inside Momentum's kernel."""
    lr_factor: float = 1.0
    weight_decay: float = 0.0
    """Decoupled weight decay, as in AdamW and Lamb."""
    l1: float = 0.0
    l2: float = 0.0
    """The regularizer's term is added after clipping, and is part of the role "gradient"."""
    clip: Clip | None = None


@dataclass(frozen=True)
class ScalerSettings:
    initial_scale: float
    is_dynamic: bool
    grow_after: int | float
    grow_by: float
    back_off_after: int | float
    back_off_by: float
    good_steps: int = 0
    bad_steps: int = 0
    """The counters before the first recorded step."""


@dataclass(frozen=True)
class Amp:
    """The auto_cast settings that the layers ran under."""

    dtype: str = "fp32"
    level: str | None = None
    master_grad: bool = False
