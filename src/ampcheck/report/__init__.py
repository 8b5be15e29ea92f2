"""Verdicts in; terminal text, JSON, CSV, Markdown and HTML out."""
