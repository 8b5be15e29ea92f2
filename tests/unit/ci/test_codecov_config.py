import codecov_config
import pytest


def test_the_projects_file_is_valid(root):
    assert codecov_config.main([str(root / "codecov.yml")]) == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("coverage: {status: {patch: {default: {treshold: 1%}}}}", "Did you mean threshold?"),
        ("coverage: {status: {project: {default: {target: banana}}}}", "auto or a percentage"),
        ("coverage: {status: {project: {default: {target: 900%}}}}", "auto or a percentage"),
        ("coverage: {status: {project: {target: 90%}}}", "coverage.status.project.target"),
        ("coverage: {status: {patch: {default: {flags: [tpu]}}}}", "flag tpu is not declared"),
        ("coment: false", "Did you mean comment?"),
        ("comment: {layout: 'diff, flagz'}", "comment.layout"),
        ("flags: {cpu: {carry_forward: true}}", "Did you mean carryforward?"),
        ("flags: {cpu: {paths: [gone/**]}}", "gone/** matches nothing"),
        ("component_management: {individual_components: [{name: x}]}", "component_id"),
        ("comment: false\ncomment: true", "duplicate key"),
        ("flags: [", "cannot read"),
        ("", "top level"),
    ],
    ids=lambda text: text[-20:],
)
def test_mistake_is_named(tmp_path, write, capsys, text, message):
    assert codecov_config.main([str(write(tmp_path / "codecov.yml", text))]) == 1
    assert message in capsys.readouterr().err
