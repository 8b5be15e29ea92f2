"""Edits of Paddle, made in memory: fixes for its known bugs, and planted faults."""
