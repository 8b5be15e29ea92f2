"""Properties of correct training. Pure NumPy: traces in, findings out."""
