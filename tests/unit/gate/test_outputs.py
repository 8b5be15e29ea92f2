"""A results folder may hold the user's own files."""

import pytest

from ampcheck.errors import SetupError
from ampcheck.gate import outputs
from ampcheck.report.results import mark_latest, new_run_folder, refuse_foreign_latest

CONTENTS = {outputs.COMMENT: "comment", outputs.PAGE: "page", outputs.COVERAGE: b"coverage"}


def test_only_the_gates_own_unedited_copies_are_replaced(tmp_path):
    assert outputs.write(CONTENTS, new_run_folder(tmp_path), tmp_path) == []
    (tmp_path / outputs.PAGE).write_text("mine")
    (tmp_path / "runs" / "mine").mkdir()
    (tmp_path / "runs" / "mine" / outputs.PAGE).write_text("mine")
    folder = new_run_folder(tmp_path)
    (notice,) = outputs.write({outputs.COMMENT: "new", outputs.PAGE: "new"}, folder, tmp_path)
    assert "report.html is not the gate's" in notice
    left = {file.name: file.read_text() for file in tmp_path.glob("*.*")}
    assert left == {outputs.COMMENT: "new", outputs.PAGE: "mine"}
    assert (folder / outputs.PAGE).read_text() == "new"


def test_a_link_of_the_users_stays_even_if_it_leads_nowhere(tmp_path):
    (tmp_path / outputs.PAGE).symlink_to("absent")
    outputs.write(CONTENTS, new_run_folder(tmp_path), tmp_path)
    assert (tmp_path / outputs.PAGE).is_symlink()
    assert not (tmp_path / "absent").exists()


@pytest.mark.parametrize("make", [lambda p: p.touch(), lambda p: p.symlink_to("runs/step-500")])
def test_a_latest_of_the_users_is_refused(tmp_path, make):
    mark_latest(new_run_folder(tmp_path))
    refuse_foreign_latest(tmp_path)
    (tmp_path / "latest").unlink()
    make(tmp_path / "latest")
    with pytest.raises(SetupError, match="is not ampcheck's link"):
        refuse_foreign_latest(tmp_path)
