"""`ampcheck check`: runs every check on a user's unchanged training script.

`on_rank` and the modules that it imports run on the ranks. `checking` and the modules that it
imports judge what the ranks recorded, and never import Paddle. `orders` and `notes` are the data
that passes between the two.
"""
