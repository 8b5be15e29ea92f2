"""Starts, monitors and stops ranks, and reserves their GPUs. Only the ranks import Paddle."""

from ampcheck.launch.build import PaddleBuild, paddle_build
from ampcheck.launch.choice import open_launcher
from ampcheck.launch.job import MAX_RANKS, Job, Nodes, RankFailure, Unavailable
from ampcheck.launch.launcher import Launcher
from ampcheck.launch.loading import load_function, load_object
from ampcheck.launch.rank import heartbeat

__all__ = [
    "MAX_RANKS",
    "Job",
    "Launcher",
    "Nodes",
    "PaddleBuild",
    "RankFailure",
    "Unavailable",
    "heartbeat",
    "load_function",
    "load_object",
    "open_launcher",
    "paddle_build",
]
