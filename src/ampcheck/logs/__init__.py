"""Other people's training logs in, loss curves out."""

from ampcheck.logs.curve import Curve
from ampcheck.logs.names import Selection
from ampcheck.logs.reader import read_curve

__all__ = ["Curve", "Selection", "read_curve"]
