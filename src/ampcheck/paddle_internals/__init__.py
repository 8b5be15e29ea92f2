"""Every private name of Paddle's that ampcheck uses outside `cpu_half`.

Each is looked up when it is needed, so a name that a new Paddle drops affects only its callers.
They get a `MissingName`, and can continue without that evidence.
"""
