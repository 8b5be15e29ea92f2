import runpy
import struct
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[3] / "tools"


def tool(name):
    return runpy.run_path(str(TOOLS / f"{name}.py"))["main"]


@pytest.mark.usefixtures("chromium")
def test_the_screenshot_is_a_picture_of_the_asked_height(tmp_path):
    (tmp_path / "page.html").write_text("<p id=detail>a case")
    picture = tmp_path / "new" / "picture.png"
    tool("screenshot")([str(tmp_path / "page.html"), str(picture), "--height=300", "--case=a"])
    assert struct.unpack(">x3s12xII", picture.read_bytes()[:24]) == (b"PNG", 1500, 300)


def test_a_screenshot_of_no_page_says_what_to_run(tmp_path, capsys):
    with pytest.raises(SystemExit):
        tool("screenshot")([str(tmp_path / "missing.html")])
    assert "Run `ampcheck report` first" in capsys.readouterr().err
