"""The package as its users get it: in a clean environment, outside the checkout."""

import ast
import json
import os
import shutil
import sys
import venv
import zipfile

import installer
import pytest

from ampcheck.checks.verdict import Verdict
from ampcheck.report.results import Run, write_results

OPTIONAL_IMPORTS = {"paddle", "tokenizers", "tomli", "tomllib"}


@pytest.fixture
def repository(tmp_path, root, git, commit):
    """The working tree as a commit, so that edits are tested before they are committed."""
    copy = tmp_path / "repository"
    for name in git(root, "ls-files", "-z", "-co", "--exclude-standard").split("\0"):
        if name and os.path.lexists(root / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / name, copy / name, follow_symlinks=False)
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
    assert installer.install(f"ampcheck @ git+{repository.as_uri()}", python=python)
    (site_packages,) = environment.glob("lib/*/site-packages")
    source = package_files(repository / "src")
    assert {"ampcheck/tolerances.toml", "ampcheck/py.typed"} < source.keys()
    assert any(name.endswith(".cc") for name in source)
    assert package_files(site_packages) == source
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
    assert installer.install(f"{wheel}[cpu]", python=python)
    (result,) = json.loads(run(command, "run", "llama-dp2-fp16-O1", "--json").stdout)
    assert (result["case"], result["verdict"]) == ("llama-dp2-fp16-O1", "pass")
    assert result["losses"] != result["baseline_losses"]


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


def package_files(folder):
    files = [path for path in (folder / "ampcheck").rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def imported_packages(files):
    names = set()
    for text in (content for name, content in files.items() if name.endswith(".py")):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module)
    return {name.partition(".")[0] for name in names}
