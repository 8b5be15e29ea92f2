"""AdamW in NumPy, for contracts that train a parameter from WEIGHT."""

import numpy as np

from ampcheck.contracts.bench import GRADIENT, WEIGHT

GRADIENTS = [GRADIENT, GRADIENT / 64, GRADIENT[::-1] / 8]
"""They shrink, so that the second moment falls and AMSGrad differs from Adam."""


def adamw(
    learning_rate=0.001,
    beta1=0.9,
    beta2=0.999,
    epsilon=1e-8,
    weight_decay=0.01,
    amsgrad=False,
    gradients=GRADIENTS,
):
    """Return WEIGHT after a step on each gradient. The defaults are those that Paddle documents."""
    weight, first, second, peak = WEIGHT, 0.0 * WEIGHT, 0.0 * WEIGHT, 0.0 * WEIGHT
    rates = np.broadcast_to(learning_rate, len(gradients))
    for count, (rate, gradient) in enumerate(zip(rates, gradients, strict=True), 1):
        first = beta1 * first + (1 - beta1) * gradient
        second = beta2 * second + (1 - beta2) * gradient**2
        peak = np.maximum(peak, second) if amsgrad else second
        move = first / (1 - beta1**count) / (np.sqrt(peak / (1 - beta2**count)) + epsilon)
        weight = weight * (1 - rate * weight_decay) - rate * move
    return weight
