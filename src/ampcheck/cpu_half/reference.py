"""Plain CPU kernels for the fused ops of production runs, which Paddle has for CUDA only.

They take and give the dtypes and shapes that the CUDA kernels do. The SPMD rules, AMP lists and
passes around them stay Paddle's.
"""

import paddle

from ampcheck.cpu_half import messages, native


def install() -> None:
    library = native.library()
    library.cpu_half_add_attention_kernels()
    library.cpu_half_add_linear_and_loss_kernels()
    # Ring attention relies on synchronize to complete its receives.
    native.replace(paddle.device, "synchronize", lambda device=None: messages.finish_receives())
    library.cpu_half_add_older_rms_norm_kernels()
    if hasattr(paddle.nn.functional, "rms_norm"):  # older versions use that op name for another op
        library.cpu_half_add_rms_norm_kernels()
