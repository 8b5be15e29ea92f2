"""Turns a user's text into a token file, and draws batches from it."""

from ampcheck.cases.recipe import TokenFile
from ampcheck.data.prepare import prepare_tokens
from ampcheck.data.tokens import check_size, token_windows

__all__ = ["TokenFile", "check_size", "prepare_tokens", "token_windows"]
