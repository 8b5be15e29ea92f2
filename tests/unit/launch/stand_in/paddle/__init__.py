"""A stand-in for a CUDA build of Paddle: it remembers what a rank asks of it."""

_device = None


def set_device(name):
    global _device
    _device = name


def get_device():
    return _device
