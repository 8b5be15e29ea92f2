"""`ampcheck check`: every check on a training script that holds no line of ampcheck.

`on_rank` and the modules that it imports run on the ranks. `checking` and those that it imports
judge what the ranks recorded, and never import Paddle.
"""
