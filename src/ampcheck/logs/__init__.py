"""Other people's training logs in, loss curves out."""

from ampcheck.logs.curve import Curve
from ampcheck.logs.reader import Selection, read_curve

__all__ = ["Curve", "Selection", "read_curve"]
