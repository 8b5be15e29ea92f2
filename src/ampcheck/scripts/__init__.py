"""`ampcheck check`: every check on a training script that holds no line of ampcheck.

on_rank, watcher, training, static_training, networks and reference run on the ranks. The other
modules judge what those recorded, and never import Paddle.
"""
