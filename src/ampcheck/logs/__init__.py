"""Reads loss curves from the logs of any trainer, and compares them."""
