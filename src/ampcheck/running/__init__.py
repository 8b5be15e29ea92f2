"""Trains a case and its references, judges it, and diagnoses a failure."""
