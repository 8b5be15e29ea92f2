import paddle_choice
import pytest

from ampcheck.paddle_versions import RELEASES, is_supported


@pytest.mark.parametrize("version", ["0.0.0", "1.8.5", "2.6.2", "3.0.0", "3.1.1", *RELEASES])
def test_setup_refuses_the_versions_that_the_package_refuses(version):
    assert version.startswith(paddle_choice.TOO_OLD) != is_supported(version)


def nvidia_smi(cuda, cards):
    return f"""#!/bin/sh
if [ $# = 0 ]; then echo '| NVIDIA-SMI 570.1   Driver Version: 570.1   CUDA Version: {cuda} |'
else printf '%s\\n' {cards}; fi
"""


MACHINES = {
    "a100-11.8": (nvidia_smi("11.8", "8.0"), "cu118", ""),
    "a100-12.4": (nvidia_smi("12.4", "8.0"), "cu118", ""),
    "h100-12.2": (nvidia_smi("12.2", "9.0"), "cu126", "CUDA 12.6, and the driver stops at 12.2"),
    "h100-12.8": (nvidia_smi("12.8", "9.0"), "cu126", ""),
    "h100-12.10": (nvidia_smi("12.10", "9.0"), "cu129", ""),
    "h100-11.8": (nvidia_smi("11.8", "9.0"), None, "CUDA 12.6, and the driver stops at 11.8"),
    "blackwell-12.8": (nvidia_smi("12.8", "10.0"), "cu129", "CUDA 12.9"),
    "blackwell-13.1": (nvidia_smi("13.1", "9.0 12.0"), "cu130", ""),
    "volta": (nvidia_smi("13.0", "8.0 7.0"), "cu126", ""),
    "volta-and-blackwell": (nvidia_smi("13.0", "7.0 12.0"), None, "PADDLE_WHEEL"),
    "unknown-card": (nvidia_smi("13.0", "'[N/A]'"), "cu130", ""),
    "old-driver": (nvidia_smi("10.2", "7.0"), None, "Update the driver"),
    "no-cuda": (nvidia_smi("N/A", "8.0"), None, ""),
    "broken-driver": (nvidia_smi("12.8", "9.0") + "exit 9", None, ""),
    "no-driver": (None, None, ""),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_gpu_build_follows_card_and_driver(tmp_path, monkeypatch, write, capsys, machine):
    script, build, message = MACHINES[machine]
    if script:
        write(tmp_path / "nvidia-smi", script)
    monkeypatch.setenv("PATH", str(tmp_path))
    expected = build and f"https://www.paddlepaddle.org.cn/packages/stable/{build}/"
    assert paddle_choice.gpu_index() == expected
    said = capsys.readouterr().err
    assert message in said
    assert bool(said) == bool(message)
