"""Stores verdicts, and renders them as terminal text, JSON, CSV, Markdown and HTML."""
