"""The model API, and the built-in models, which only ranks import."""
