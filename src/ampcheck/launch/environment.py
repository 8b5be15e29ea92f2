"""The environment variables of ranks, and of the processes that start them."""

import os
import re
from collections.abc import Mapping

# A cluster's scheduler or an outer launch may have set these. They would override ours in Paddle.
_OUTER_LAUNCH_VARIABLES = re.compile(
    r"PADDLE_(TRAINER|MASTER|CURRENT_ENDPOINT|DISTRI_BACKEND|GLOBAL_|LOCAL_|RANK|NNODES|NPROC"
    r"|DEVICES|JOB_ID|RUN_MODE|LOG_|START_PORT|ELASTIC_|MAX_RESTART|SERVER|HETER|AUTO_|SORT_IP"
    r"|IPS|BACKUP_ENV_PATH|LAUNCH_WITH_ARGS|WITH_GLOO)"
    r"|(MASTER_ADDR|MASTER_PORT|POD_IP|POD_NAME|DISTRIBUTED_TRAINER_ENDPOINTS|FLAGS_selected_gpus)$"
)
# Threads do not survive a fork, and their number changes the order of sums.
_ON_CPU = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "PADDLE_DISTRI_BACKEND": "gloo",
}
_ON_GPU = {"PADDLE_DISTRI_BACKEND": "nccl"}
# Make kernels deterministic, and turn off TF32, which has only fp16's precision.
REPEATABLE_ON_GPU = {
    "FLAGS_cudnn_deterministic": "1",
    "FLAGS_cudnn_exhaustive_search": "0",  # a convolution raises if both are set
    "FLAGS_embedding_deterministic": "1",
    "NVIDIA_TF32_OVERRIDE": "0",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
}


def rank_environment(device: str, jitter: int = 0) -> dict[str, str]:
    """Return this process's environment, adjusted for ranks on `device`."""
    inherited = {k: v for k, v in os.environ.items() if not _OUTER_LAUNCH_VARIABLES.match(k)}
    inherited.pop("PYTEST_XDIST_TESTRUNUID", None)  # or a rank waits for cores reserved for it
    defaults = {"GLOG_minloglevel": "1", "OMP_NUM_THREADS": "1"}
    fixed = {"PYTHONUNBUFFERED": "1"} | (_ON_CPU if device == "cpu" else _ON_GPU)
    return defaults | inherited | fixed | {"AMPCHECK_JITTER": str(jitter)}


def group_variables(rank: int, ranks: int, port: int) -> dict[str, str]:
    """Return the variables that `paddle.distributed.launch` sets for a rank on one machine."""
    # Only the master's port is ever opened. The other endpoints only identify ranks.
    endpoints = [f"127.0.0.1:{(port + number) % 65536}" for number in range(ranks)]
    return {
        "PADDLE_MASTER": endpoints[0],
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_NNODES": "1",
        "PADDLE_AUTO_CLUSTER": "0",
        "POD_NAME": "ampcheck",  # without it, dist.to_static forms no process group
        "FLAGS_selected_gpus": str(rank),
        **dict.fromkeys(
            ("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE", "PADDLE_LOCAL_SIZE"), str(ranks)
        ),
        **dict.fromkeys(
            ("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK", "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"),
            str(rank),
        ),
    }


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> dict[bytes, bytes | None]:
    """Return the variables that differ, with None for removed ones.

    They are bytes, as a value need not be valid UTF-8.
    """
    return {
        os.fsencode(name): os.fsencode(after[name]) if name in after else None
        for name in {*before, *after}
        if before.get(name) != after.get(name)
    }
