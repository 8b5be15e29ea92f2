"""Runs on a rank, and as a script on Paddle as it comes."""

import ctypes
import json
import os
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

from ampcheck.cpu_half import native, self_test
from ampcheck.errors import SetupError


def train_in_fp32():
    paddle.seed(0)
    rng = np.random.default_rng(0)
    network = nn.Sequential(
        *(nn.Embedding(16, 8), nn.LayerNorm(8), nn.Linear(8, 8, bias_attr=False), nn.GELU()),
        *(nn.Dropout(0.1), nn.Unflatten(1, [2, 2]), nn.Conv2D(2, 2, 1), nn.BatchNorm2D(2)),
        *(nn.Flatten(), nn.Linear(32, 16)),
    )
    clip = nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(0.03, parameters=network.parameters(), grad_clip=clip)
    losses = []
    for _ in range(20):
        tokens = paddle.to_tensor(rng.integers(16, size=(32, 4)))
        loss = nn.functional.cross_entropy(network(tokens), tokens[:, 0])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    weights = [weight for weight in network.parameters() if weight.trainable]
    return losses, [weight.numpy().ravel().tolist() for weight in weights]


def libraries_in_lookup_order():
    """The loader lists libraries as it searches them: breadth first from the one asked for."""
    names = []

    class Library(ctypes.Structure):
        _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(Library), ctypes.c_size_t, ctypes.c_void_p)
    def note(library, size, data):
        path = Path(os.fsdecode(library.contents.name)).resolve()
        if path.is_relative_to(Path(paddle.__file__).parent.resolve()):
            names.append(path.name)
        return 0

    ctypes.CDLL(None).dl_iterate_phdr(note, None)
    return names


def measure(payload=None):
    return {"training": train_in_fp32(), "libraries": libraries_in_lookup_order()}


def load_too_late():
    """Paddle is bound to its own functions by now, as a build that hides them would be."""
    try:
        native.register_kernels("3.3.1")
    except SetupError as error:
        return str(error)


def self_test_without_the_library():
    try:
        self_test.run()
    except SetupError as error:
        return str(error)


if __name__ == "__main__":
    found = measure() | {"self_test": self_test_without_the_library(), "late": load_too_late()}
    Path(sys.argv[1]).write_text(json.dumps(found))
    os._exit(0)  # Paddle takes a second to take itself apart
