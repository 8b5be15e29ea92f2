"""Names for the types of Paddle's objects. This is the only module that may import `Any`.

mypy does not analyse Paddle, and the pytest process does not import it, so each name is an alias
of `Any`. It tells the reader what a value is. ampcheck's own values have real types.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array: TypeAlias = NDArray[Any]
    """A tensor's values in NumPy, in any dtype."""
else:  # importing NumPy here would delay the start of the ranks
    Array = object

Tensor: TypeAlias = Any
"""A dense or distributed tensor, or a parameter."""
DType: TypeAlias = Any
Place: TypeAlias = Any
Layer: TypeAlias = Any
Optimizer: TypeAlias = Any
"""An optimizer, or one of the wrappers that shard it."""
Scaler: TypeAlias = Any
Scheduler: TypeAlias = Any
"""A learning rate scheduler."""
DataLoader: TypeAlias = Any

Mesh: TypeAlias = Any
Placement: TypeAlias = Any
Group: TypeAlias = Any
"""A communication group of ranks."""
Strategy: TypeAlias = Any
"""The options of `dist.to_static` or of fleet, or a section of them."""

DistModel: TypeAlias = Any
"""The result of `dist.to_static`."""
Program: TypeAlias = Any
Operation: TypeAlias = Any
"""An op in a static program."""
Value: TypeAlias = Any
"""An input or output of an op in a static program."""

Nested: TypeAlias = Any
"""A tensor, or lists, tuples and dicts of tensors and other values: a batch or a layer's output."""
PaddleObject: TypeAlias = Any
"""Any other object of Paddle's, or an argument or result that a wrapper passes on."""
Function: TypeAlias = Callable[..., Any]
"""A function or method of Paddle's, or a wrapper or hook that takes its arguments."""
