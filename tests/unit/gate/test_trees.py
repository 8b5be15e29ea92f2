"""From a checkout to the two Paddles that are compared."""

import shutil

import pytest

from ampcheck.errors import UsageError
from ampcheck.gate import trees
from ampcheck.gate.checkout import read_checkout

PATH = "amp/scaler.py"


def sides(repository, base="main"):
    return trees.overlaid(read_checkout(repository.root / "python", base), repository.installed)


def test_the_change_is_all_since_the_fork_whether_committed_or_not(repository):
    repository.edit("* 2", "* 3")
    repository.commit()
    repository.git("checkout", "main")
    repository.edit("100", "200")
    repository.commit()
    repository.git("checkout", "change")
    repository.scaler.with_name("新 file.py").write_text("x = 1\n")
    repository.scaler.with_name("scaler.py.orig").touch()
    (repository.root / "python/paddle/distributed/launch.py").unlink()
    checkout = read_checkout(repository.root, "main")
    assert checkout.label == repository.git("rev-parse", "HEAD") + "+"
    base, head = sides(repository)
    assert base.files == {}
    assert head.files == {
        PATH: repository.scaler.read_bytes(),
        "amp/新 file.py": b"x = 1\n",
        "distributed/launch.py": None,
    }


def test_the_change_is_merged_into_an_installed_file_that_differs_elsewhere(repository):
    repository.edit("100", "200", repository.installed / PATH)
    repository.edit("3.3.1", "3.3.2", repository.installed / "version/__init__.py")
    repository.edit("* 2", "* 3")
    repository.scaler.write_bytes(repository.scaler.read_bytes().replace(b"\n", b"\r\n"))
    base, head = sides(repository)
    assert base.files == {}
    assert b"200" in head.read(PATH)
    assert b"* 3" in head.read(PATH)
    elsewhere = read_checkout(repository.root, "main").differs_elsewhere(repository.installed)
    assert elsewhere == ["version/__init__.py"]


def test_the_base_has_a_fix_that_the_change_reverts_though_the_installed_paddle_lacks_it(
    repository,
):
    repository.edit("* 2", "* 3")
    repository.commit()
    repository.edit("* 3", "* 2")
    base, head = sides(repository, "HEAD")
    assert b"* 3" in base.read(PATH)
    assert head.files == {}


def test_a_conflict_names_the_file_and_the_fix(repository):
    repository.edit("* 2", "* 4", repository.installed / PATH)
    repository.edit("* 2", "* 3")
    with pytest.raises(UsageError, match=r"does not apply.*amp/scaler\.py.*--base-wheel"):
        sides(repository)


@pytest.mark.parametrize(
    ("name", "needs_a_build"),
    [
        ("paddle/phi/kernels/add.cu", True),
        ("paddle/phi/ops/yaml/ops.yaml", True),
        ("paddle/phi/api/generator/api_gen.py", True),
        ("CMakeLists.txt", True),
        ("test/cpp/add_test.cc", False),
        ("paddle/README.md", False),
    ],
)
def test_compiled_code_is_refused_without_a_wheel(repository, name, needs_a_build):
    (repository.root / name).parent.mkdir(parents=True, exist_ok=True)
    (repository.root / name).write_text("new")
    repository.commit()
    if needs_a_build:
        with pytest.raises(UsageError, match=f"needs a build, for {name}.*--wheel"):
            sides(repository)
    else:
        assert sides(repository)[1].files == {}


def test_a_wrong_checkout_or_base_is_named(repository, tmp_path):
    with pytest.raises(UsageError, match="--base --help is not a commit"):
        read_checkout(repository.root, "--help")
    with pytest.raises(UsageError, match="there is no folder"):
        read_checkout(tmp_path / "absent", "main")
    (repository.root / "python").rename(repository.root / "other")
    with pytest.raises(UsageError, match="not a checkout of Paddle"):
        read_checkout(repository.root, "main")


def test_laying_out_copies_only_the_changed_files(repository, tmp_path):
    before = (repository.installed / PATH).read_bytes()
    files = {PATH: b"new", "fresh/one.py": b"", "__init__.py": None}
    package = trees.Tree(repository.installed, files).lay_out(tmp_path / "out")
    assert (package / PATH).read_bytes() == b"new"
    assert (package / "fresh/one.py").exists()
    assert not (package / "__init__.py").exists()
    assert (package / "distributed").is_symlink()
    assert (repository.installed / PATH).read_bytes() == before


def test_the_heads_wheel_must_have_the_change_and_the_bases_must_not(repository):
    repository.edit("* 2", "* 3")
    checkout, base = read_checkout(repository.root, "main"), trees.Tree(repository.installed)
    head = trees.Tree(repository.scaler.parents[1])
    trees.check_wheels(checkout, base, head)
    with pytest.raises(UsageError, match="--wheel lacks its edits to python/paddle/amp/scaler"):
        trees.check_wheels(checkout, base, base)
    with pytest.raises(UsageError, match="base's Paddle already has its edits"):
        trees.check_wheels(checkout, head, head)


def test_a_wheel_must_be_built_from_the_changed_kernels(repository, tmp_path):
    (repository.root / "paddle").mkdir()
    (repository.root / "paddle/add.cc").write_text("new")
    repository.commit()
    checkout, base = read_checkout(repository.root, "main"), trees.Tree(repository.installed)
    head = trees.Tree(shutil.copytree(base.package, tmp_path / "built"))
    (base.package / "libphi.so").write_text("old")

    def check(binary, commit):
        (head.package / "libphi.so").write_text(binary)
        version = f"commit = '{repository.git('rev-parse', commit)}'"
        (head.package / "version/__init__.py").write_text(version)
        trees.check_wheels(checkout, base, head)

    check("new", "HEAD")
    for binary, commit in (("old", "HEAD"), ("new", "main")):
        with pytest.raises(UsageError, match=r"lacks its edits to paddle/add\.cc"):
            check(binary, commit)


def test_a_wheel_is_unpacked_once_and_another_file_is_refused(repository, tmp_path, monkeypatch):
    monkeypatch.setenv("AMPCHECK_CACHE_DIR", str(tmp_path / "cache"))
    tree = trees.unpacked(wheel := repository.wheel("* 2", "* 3"))
    assert trees.unpacked(wheel) == tree
    assert trees.differing_files(trees.Tree(repository.installed), tree) == [PATH]
    with pytest.raises(UsageError, match="cannot unpack"):
        trees.unpacked(repository.scaler)


def test_a_changed_paddle_keeps_the_gpu_libraries_beside_it(repository, tmp_path, monkeypatch):
    (repository.installed.parent / "nvidia" / "nccl").mkdir(parents=True)
    monkeypatch.syspath_prepend(repository.installed.parent)
    monkeypatch.setenv("AMPCHECK_CACHE_DIR", str(tmp_path / "cache"))
    overlay = trees.Tree(repository.installed, {PATH: b"new"})
    for tree in (overlay, trees.unpacked(repository.wheel())):
        assert (tree.lay_out(tmp_path / "out") / ".." / "nvidia" / "nccl").is_dir()
