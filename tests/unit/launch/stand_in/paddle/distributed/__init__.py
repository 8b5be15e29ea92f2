import os
import types

parallel = types.SimpleNamespace()
_world_size = 1


def init_parallel_env():
    global _world_size
    _world_size = int(os.environ["PADDLE_TRAINERS_NUM"])


def get_world_size():
    return _world_size
