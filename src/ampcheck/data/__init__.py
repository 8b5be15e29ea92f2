"""Turns a user's text into a token file, and draws batches from it."""

from ampcheck.data.prepare import prepare_tokens

__all__ = ["prepare_tokens"]
