"""set_rng_state raises when it is told the device. Run on 1 rank."""

import paddle

state = paddle.get_rng_state("cpu")
paddle.set_rng_state(state, "cpu")  # AttributeError: 'str' object has no attribute ...
