"""paddle.nn.functional has no rms_norm. Run on 1 rank."""

import paddle.nn.functional as F

assert hasattr(F, "rms_norm"), "there is no paddle.nn.functional.rms_norm"
