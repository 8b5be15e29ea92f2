"""Tests mixed precision under PaddlePaddle's auto-parallel, with or without GPUs."""
