"""The combinations that PaddleNLP's CI trains with. docs/paddlenlp-cases.md pairs them up."""

import pytest


@pytest.mark.amp(
    cases=["llama-tp2-bf16-O2-mastergrad-clip-llmlists"],
    nightly=[
        (
            "llama-dp2-zero1-bf16-O2-mastergrad-clip-accum-llmlists-flashattn"
            "-fusedrope-fusedffn-tensorfusion-zerooverlap"
        ),
        "llama-dp2-tp2-pp2-fp16-O2-mastergrad-clip-accum",
        "longllama-tp2-cp2-fp16-O2-mastergrad-clip-ring-flashattn",
        "longllama-cp2-fp16-O2-mastergrad-parallelize-clip-ring-flashattn",
        "llama-tp2-pp2-fp16-O2-mastergrad-fthenb-flashattn",
        "llama-pp4-bf16-O2-static-vpp-flashattn-splitbackward",
        (
            "llama-dp2-pp2-zero1-bf16-O2-mastergrad-static-vpp-llmlists-flashattn"
            "-fusedrope-fusedrms-gradadd-sendoverlap"
        ),
        "llama-dp2-bf16-O2-mastergrad-static-clip-llmlists-fusedffn-fusedrms",
        "llama-tp2-sp-bf16-O2-mastergrad-static-recompute-llmlists-refined",
        "llama-tp2-pp2-sp-bf16-O2-mastergrad-static-llmlists",
        "llama-pp2-bf16-O2-mastergrad-static-fthenb-llmlists-fusedffn",
        "llama-tp2-pp2-bf16-O2-mastergrad-static-1f1b-fusedrope-fusedffn-tpoverlap-sendoverlap",
        "llama-dp2-bf16-O2-mastergrad-static-clip-llmlists-fusedffn-cinn",
        "llama-dp2-tp2-zero1-bf16-O2-mastergrad-static-parallelize-withlora-flashattn",
        "llama-dp2-tp2-sp-zero1-bf16-O2-mastergrad-clip-fusedrope-fusedffn-fusedrms",
        "moe-tp2-bf16-O2-clip-accum-alltoall-flashattn-fusedrope-fusedrms",
        "moe-tp2-pp2-bf16-O2-clip-alltoall-flashattn-fusedrope-fusedrms",
        "gpt-dp2-tp2-pp2-fp16-O2-clip",
        "gpt-dp2-tp2-pp2-zero1-fp16-O2-parallelize-clip",
        "gpt-tp2-pp2-fp16-O2-mastergrad-static-fthenb-syncshared",
        (
            "gpt-dp2-pp2-zero1-fp16-O2-mastergrad-static-1f1b-legacylinear-gradadd"
            "-tensorfusion-zerooverlap-sendoverlap"
        ),
        (
            "gpt-dp2-tp2-zero1-fp16-O2-mastergrad-static-parallelize-tensorfusion"
            "-zerooverlap-tpoverlap"
        ),
        "qwen-dp2-tp2-pp2-bf16-O2-clip-recompute",
        "qwen-tp2-bf16-O2-mastergrad-static-accum-flashattn-fusedrope",
        "qwen-tp2-pp2-bf16-O2-mastergrad-static-1f1b-flashattn-fusedrope",
    ],
)
def test_the_options_of_a_real_run_work_together(amp_case, amp_check):
    """Each is judged against fp32 and its twins, where PaddleNLP compares one stored loss."""
    amp_check(amp_case)
