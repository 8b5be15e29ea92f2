"""Collects the functions of a file that runs on ranks, so that one launch serves many tests."""

import itertools
import traceback
from pathlib import Path

import numpy as np
import paddle

HALVES = ("float16", "bfloat16")


class Probes:
    def __init__(self):
        self._calls = {}
        self.folder = None

    def add(self, *choices):
        """The function is called for each combination, whose outcome is "function/one/other"."""

        def register(function):
            for arguments in itertools.product(*choices):
                name = "/".join([function.__name__, *map(str, arguments)])
                self._calls[name] = function, arguments
            return function

        return register

    def run(self, payload):
        self.folder = Path(payload["folder"])
        outcomes = {}
        for name, (function, arguments) in self._calls.items():
            try:
                outcomes[name] = {"returned": function(*arguments)}
            except Exception:
                outcomes[name] = {"raised": traceback.format_exc()}
        return outcomes


def tensor(values, dtype, needs_grad=False):
    values = np.asarray(values)
    result = paddle.to_tensor(values.astype("float32") if dtype in HALVES else values).astype(dtype)
    result.stop_gradient = not needs_grad
    return result


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def dtype_of(x):
    return str(x.dtype).removeprefix("paddle.")


def array(x):
    """This rank's values, with half ones as fp32."""
    x = x._local_value() if x.is_dist() else x
    return (x.astype("float32") if dtype_of(x) in HALVES else x).numpy().copy()
