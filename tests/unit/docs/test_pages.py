"""The docs' commands and programs work as typed, and their links lead somewhere.

An `sh` block is run. A `console` block needs outside code, a service or many minutes, so only its
arguments are checked. A `python` block is saved under the last file name in the paragraph before
it. If there is none, it is run.
"""

import importlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from ampcheck import cli

ROOT = Path(__file__).parents[3]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]
BLOCK = re.compile(r"((?:^.+\n)*)\n^```(\w*)\n((?:.*\n)*?)```", re.MULTILINE)


def pages_with(*languages):
    found = [
        p for p in PAGES if any(kind in languages for _, kind, _ in BLOCK.findall(p.read_text()))
    ]
    # No name under tests/unit may hold "amp", as "examples" does.
    return pytest.mark.parametrize("page", sorted(found), ids=lambda page: page.stem)


def lines_of(block):
    return [line for line in block.replace("\\\n", " ").splitlines() if line.strip()]


def in_shell(line, folder):
    variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    # The suite's own tests train these cases already.
    variables["PYTEST_ADDOPTS"] = "--collect-only -p no:cacheprovider"
    options = {"cwd": folder, "env": variables, "capture_output": True, "text": True}
    return subprocess.run(["bash", "-c", line], timeout=900, **options)


@pages_with("sh", "python")
def test_the_commands_run_as_typed(page, command, jobs, tmp_path):
    for folder in ("docs", "known_bugs", "tools"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    for before, language, block in BLOCK.findall(page.read_text()):
        if language == "python":
            names = re.findall(r"`(\w+\.py)`", before)
            (tmp_path / ["program.py", *names][-1]).write_text(block)
            block = "" if names else "python program.py"
        for line in lines_of(block) if language in ("sh", "python") else ():
            program, *words = shlex.split(line, comments=True)
            # A user's model imports Paddle, which must stay out of this process.
            if program == "ampcheck" and {"launch", "check", "--model", ">"}.isdisjoint(words):
                done = command(*words)  # on the launcher that all tests share
            else:
                is_of_the_checkout = program.startswith("ci/") or (
                    program == "pytest" and not any(tmp_path.glob("test_*.py"))
                )
                done = in_shell(line, ROOT if is_of_the_checkout else tmp_path)
            status = re.search(r"#.*\bexits (\d+)", line)
            assert done.returncode == int(status[1] if status else 0), (line, done)


@pages_with("console")
def test_the_other_commands_exist_and_take_their_arguments(page):
    blocks = [block for _, kind, block in BLOCK.findall(page.read_text()) if kind == "console"]
    for line in lines_of("".join(blocks)):
        if called := re.match(
            r"\$ (?:\w+=\S+ )*(?:python )?(ampcheck |(?:ci|tools)/\S+)(.*)", line
        ):
            if called[1] == "ampcheck ":
                cli.parse(shlex.split(called[2].partition(" > ")[0], comments=True))
            else:
                assert (ROOT / called[1]).is_file(), line


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken


RELEASED = {
    "ampcheck": ["Model", "Plan", "BuildOptions", "suite", "AmpcheckError"],
    "ampcheck.launch": ["Job", "open_launcher", "heartbeat", "RankFailure", "Unavailable"],
    "ampcheck.cpu_half": ["install", "emulate_gpu"],
    "ampcheck.data": ["prepare_tokens"],
}


@pytest.mark.parametrize("module", RELEASED, ids=range(len(RELEASED)))
def test_the_released_names_exist_and_are_on_the_api_page(module):
    text = (ROOT / "docs/api.md").read_text()
    section = text.partition(f"## `{module}`\n")[2].partition("\n## ")[0]
    for name in RELEASED[module]:
        assert callable(getattr(importlib.import_module(module), name))
        assert f"`{name}" in section
