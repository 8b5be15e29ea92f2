import installer
import paddle_choice
import pytest


def nvidia_smi(cuda, cards):
    return f"""#!/bin/sh
if [ $# = 0 ]; then echo '| NVIDIA-SMI 570.1   Driver Version: 570.1   CUDA Version: {cuda} |'
else printf '%s\\n' {cards}; fi
"""


@pytest.mark.parametrize(
    ("script", "build"),
    [
        (nvidia_smi("11.8", "8.0"), "cu118"),
        (nvidia_smi("12.4", "8.0"), "cu118"),
        (nvidia_smi("12.8", "9.0"), "cu126"),
        (nvidia_smi("12.10", "9.0"), "cu129"),
        (nvidia_smi("13.1", "9.0 12.0"), "cu130"),
        (nvidia_smi("13.0", "8.0 7.0"), "cu126"),
        (nvidia_smi("13.0", "'[N/A]'"), "cu130"),
        (nvidia_smi("11.4", "8.0"), None),
        (nvidia_smi("N/A", "8.0"), None),
        (nvidia_smi("12.8", "9.0") + "exit 9", None),
        (None, None),
    ],
    ids=[
        *("11.8", "12.4", "12.8", "12.10", "13.1", "volta", "unknown-card"),
        *("old-driver", "no-cuda", "broken-driver", "no-driver"),
    ],
)
def test_gpu_build_follows_the_driver(tmp_path, monkeypatch, write, script, build):
    if script:
        write(tmp_path / "nvidia-smi", script)
    monkeypatch.setenv("PATH", str(tmp_path))
    expected = build and f"https://www.paddlepaddle.org.cn/packages/stable/{build}/"
    assert paddle_choice.gpu_index() == expected


def test_uv_is_told_what_pip_would_do(tmp_path, monkeypatch, write):
    settings = "[global]\nindex-url = file:///a\n[install]\nfind-links =\n /b\n /c\n"
    monkeypatch.setenv("PIP_CONFIG_FILE", str(write(tmp_path / "pip.conf", settings)))
    monkeypatch.setenv("PIP_INDEX_URL", "file:///mirror")
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
    found = installer.pip_settings()
    variables = installer.uv_variables({key: found[key] for key in ("index-url", "find-links")})
    assert variables["UV_INDEX_URL"] == "file:///mirror"
    assert variables["UV_FIND_LINKS"] == "/b,/c"


def test_setting_that_uv_would_ignore_leaves_the_work_to_pip():
    assert installer.uv_variables({"timeout": "9"}) is not None
    assert installer.uv_variables({"timeout": "9", "client-cert": "me.pem"}) is None
