"""Runs many small tests in one launch, and survives a test that crashes or hangs its ranks."""
