import os
from pathlib import Path

import coverage_gate
import pytest

SETTINGS = """
coverage:
  status:
    project:
      default: {target: 70%}
      no-drop: {target: auto, threshold: 5%}
    patch:
      default: {target: 60}
"""
# Stands in for a run of the tests: it reports what the commit says that it would.
MEASURE = '#!/bin/sh\ncd "$(dirname "$0")/.." && cp expected.xml coverage.xml\n'
NAME = "src/my 模块.py"


@pytest.fixture(autouse=True)
def _repository(tmp_path, monkeypatch, write, git, commit, coverage_xml):
    """The base has 10 lines, 80% covered. The branch commits line 11, and has 12 and 13 unsaved."""
    monkeypatch.chdir(tmp_path)
    source = "".join(f"line_{number} = 0\n" for number in range(1, 11))
    write(Path(NAME), source)
    write(Path("codecov.yml"), SETTINGS)
    write(Path("ci/coverage.sh"), MEASURE)
    write(Path("expected.xml"), coverage_xml({NAME: "ccccccccmm"}))
    commit(tmp_path)
    git(tmp_path, "switch", "--create", "work")
    write(Path(NAME), source + "a = 1\n")
    commit(tmp_path)
    write(Path(NAME), source + "a = 1\nb = 2\nc = 3\n")


@pytest.fixture
def gate(capfd, write, coverage_xml):
    def gate(letters, *arguments, others=None):
        write(Path("coverage.xml"), coverage_xml({NAME: letters, **(others or {})}))
        status = coverage_gate.main(arguments)
        printed = capfd.readouterr()
        return status, printed.out + printed.err

    return gate


def test_covered_change_passes_and_the_base_is_measured_once(gate):
    status, text = gate("ccccccccmmccc")
    assert status == 0
    assert "Project: 80.00% before" in text
    assert "84.62% after. Patch: 100.00%." in text
    assert "not covered" not in text
    assert "gate: measuring" in text
    assert gate("ccccccccmmccc") == (0, text.partition("gate: measuring")[0])


def test_uncovered_change_fails_and_its_lines_are_listed(gate, write):
    write(Path("src/new.py"), "")
    status, text = gate("cccccccccccpm", "--no-measure", others={"src/new.py": "mc.m"})
    assert status == 1
    assert "| patch/default | 33.33% | 60.00% | **fail** |" in text
    assert f"- `{NAME}`: 12-13" in text
    assert "- `src/new.py`: 1, 4" in text
    assert "not measured before" in text


@pytest.mark.parametrize(
    ("before", "after", "failing"),
    [("cm", "cccccmmmmmccc", "project/default"), ("cc", "ccccccccmmccc", "project/no-drop")],
)
def test_low_project_coverage_fails(gate, write, coverage_xml, before, after, failing):
    write(Path("base.xml"), coverage_xml({NAME: before}))
    status, text = gate(after, "--base-report", "base.xml")
    assert status == 1
    assert [row.split()[1] for row in text.splitlines() if "**fail**" in row] == [failing]


def test_informational_status_does_not_fail(gate, write):
    write(Path("codecov.yml"), SETTINGS.replace("60}", "60, informational: true}"))
    status, text = gate("ccccccccccmmm", "--no-measure")
    assert status == 0
    assert "below, informational" in text


def test_renamed_file_is_not_new_code(gate, git):
    git(".", "mv", NAME, "src/moved.py")
    _, text = gate("", "--no-measure", others={"src/moved.py": "mmmmmmmmmmccc"})
    assert "Patch: 100.00%" in text


def test_stored_figure_is_the_next_changes_base(gate, commit):
    head = commit(Path())
    gate("ccccccccmmccc", "--no-measure", "--keep")
    _, text = gate("ccccccccccccc", "--no-measure", "--base", head)
    assert "84.62% before" in text
    assert "no measured line changed" in text


def test_report_older_than_the_source_is_made_again(write, coverage_xml, capfd):
    os.utime(write(Path("coverage.xml"), coverage_xml({NAME: "m"})), (0, 0))
    assert coverage_gate.main(["--no-measure"]) == 0
    assert "80.00% after" in capfd.readouterr().out


def test_mistake_in_the_settings_is_an_error(gate, write):
    write(Path("codecov.yml"), SETTINGS.replace("threshold", "treshold"))
    status, text = gate("c")
    assert status == 2
    assert "treshold" in text


def test_unknown_base_is_an_error(gate):
    status, text = gate("c", "--base", "nowhere")
    assert status == 2
    assert "shares no commit with nowhere" in text


def test_script_refuses_another_projects_report(root, run, write, coverage_xml):
    write(Path("other.xml"), coverage_xml({"elsewhere.py": "c"}))
    result = run(root / "ci/coverage_gate.sh", "other.xml", status=2)
    assert "no file of this repository" in result.stderr
