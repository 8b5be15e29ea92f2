"""The package as its users get it: in a clean environment, outside the checkout."""

import ast
import os
import shutil
import sys
import venv
import zipfile

import pytest

from ampcheck.checks.verdict import Verdict
from ampcheck.report.results import Run, read_results, write_results

OPTIONAL_IMPORTS = {"paddle", "safetensors", "tokenizers", "tomli", "tomllib"}
CASE = "llama-dp2-fp16-O1"
PROJECT = """
[tool.ampcheck]
results = "stored"

[tool.pytest.ini_options]
addopts = "--no-such-option"
"""


@pytest.fixture
def repository(tmp_path, root, git, commit, write):
    """The working tree as a commit, so that edits are tested before they are committed."""
    copy = tmp_path / "repository"
    for name in git(root, "ls-files", "-z", "-co", "--exclude-standard").split("\0"):
        if name and os.path.lexists(root / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / name, copy / name, follow_symlinks=False)
    for name in ("tests/auto_parallel/deep/er/table.toml", "known_bugs/a-bug/reproducer.py"):
        write(copy / name, "")
    commit(copy)
    return copy


@pytest.fixture
def wheel(tmp_path, repository, run):
    """Built from the sdist, as a release is."""
    build = (sys.executable, "-m", "hatchling", "build", "--directory", tmp_path, "--target")
    run(*build, "sdist", cwd=repository)
    (sdist,) = tmp_path.glob("*.tar.gz")
    run("tar", "-xf", sdist, cwd=tmp_path)
    source = tmp_path / sdist.name.removesuffix(".tar.gz")
    assert not (source / "src/ampcheck/tolerances.toml").is_symlink()
    run(*build, "wheel", cwd=source)
    return next(tmp_path.glob("*.whl"))


@pytest.fixture
def environment(tmp_path, monkeypatch):
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("AMPCHECK_CACHE_DIR", str(tmp_path / "cache"))
    yield folder
    shutil.rmtree(folder)  # a gigabyte, which pytest would keep for three runs


# One test with one environment, since each further one would unpack and compile Paddle again.
def test_install_from_git_and_from_a_wheel(repository, wheel, environment, run):
    python, command = str(environment / "bin/python"), environment / "bin/ampcheck"
    install = (sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile")
    run(*install, f"git+{repository.as_uri()}")
    (site_packages,) = environment.glob("lib/*/site-packages")
    source = files_in(repository / "src/ampcheck", "ampcheck")
    source |= files_in(repository / "tests/auto_parallel", "ampcheck/tests/auto_parallel")
    source |= files_in(repository / "known_bugs", "ampcheck/known_bugs")
    assert {"ampcheck/tolerances.toml", "ampcheck/py.typed"} < source.keys()
    assert any(name.endswith(".cc") for name in source)
    assert files_in(site_packages / "ampcheck", "ampcheck") == source
    with zipfile.ZipFile(wheel) as archive:
        assert {name: archive.read(name) for name in source} == source

    assert not (site_packages / "paddle").exists()
    find = (
        "import importlib.util as u, sys; print(*(m for m in sys.argv[1:] if not u.find_spec(m)))"
    )
    undeclared = run(python, "-c", find, *imported_packages(source) - OPTIONAL_IMPORTS).stdout
    assert undeclared.split() == []
    check_commands_that_need_no_paddle(command, run)

    shutil.rmtree(repository)
    run(*install, f"{wheel}[cpu]")
    installed = files_but_bytecode(site_packages)
    check_the_suite(command, run)
    assert files_but_bytecode(site_packages) == installed


def check_the_suite(command, run):
    """In a project whose settings for ampcheck apply, and whose settings for pytest do not."""
    work = command.parents[2] / "work"
    (work / "conftest.py").write_text("raise SystemExit")
    (work / "pyproject.toml").write_text(PROJECT)
    run(command, "test", "-n1", "-k", f"{CASE} and test_amp_layouts")
    (verdict,) = read_results(work / "stored").cases
    assert (verdict.case, verdict.verdict) == (CASE, "pass")
    assert verdict.losses != verdict.baseline_losses

    test = "tests/auto_parallel/test_amp_public_names.py::test_no_reason_is_stale"
    assert "1 passed in" in run(command, "test", test).stdout
    run(command, "test", "-k", "nothing_has_this_name", status=5)
    mapping = ("pr", ".", "--base", "main", "--map-only", "-k", "test_no_reason_is_stale")
    assert "The map has 1 test" in run(command, *mapping).stdout


def check_commands_that_need_no_paddle(command, run):
    work = command.parents[2] / "work"
    for name, slope in [("good.csv", 0.125), ("bad.csv", 0.0625)]:
        rows = [f"{step},{5 - slope * step}\n" for step in range(1, 31)]
        (work / name).write_text("step,loss\n" + "".join(rows))
    assert run(command, "curve", "good.csv").stdout.splitlines()[:2] == ["step,loss", "1,4.875"]
    run(command, "compare", "good.csv", "good.csv")
    run(command, "compare", "good.csv", "bad.csv", status=1)
    write_results(Run(run_id="1", cases=[Verdict(case="mlp-dp2-fp32", verdict="pass")]), work)
    run(command, "report", "results.json", "--html", "page.html")
    assert "mlp-dp2-fp32" in (work / "page.html").read_text(encoding="utf-8")


def files_in(folder, prefix):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {f"{prefix}/{path.relative_to(folder)}": path.read_bytes() for path in files}


def files_but_bytecode(folder):
    """Python compiles whatever it imports. pytest's own compiled files have other names."""
    names = {os.path.join(top, name) for top, _, files in os.walk(folder) for name in files}
    return {name for name in names if not name.endswith(f".{sys.implementation.cache_tag}.pyc")}


def imported_packages(files):
    names = set()
    for text in (content for name, content in files.items() if name.endswith(".py")):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module)
    of_the_suite = {
        part.removesuffix(".py") for name in files if "/tests/" in name for part in name.split("/")
    }
    return {name.partition(".")[0] for name in names} - of_the_suite
