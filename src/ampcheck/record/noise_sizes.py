from ampcheck.thresholds import NOISE as NOISE  # SHIM
