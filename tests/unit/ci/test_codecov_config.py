import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

load = YAML(typ="safe").load


def test_every_path_matches_a_file(root):
    """Otherwise its flag or component would measure nothing, in silence."""
    settings = load(root / "codecov.yml")
    parts = [
        *settings["flags"].values(),
        *settings["component_management"]["individual_components"],
    ]
    assert [path for part in parts for path in part["paths"] if not any(root.glob(path))] == []


@pytest.mark.parametrize(
    "text",
    [
        "coverage: {status: {patch: {default: {treshold: 1%}}}}",
        "coverage: {status: {project: {default: {target: banana}}}}",
        "coverage: {status: {project: {default: {target: 900%}}}}",
        "coverage: {status: {project: {target: 90%}}}",
        "coment: false",
        "comment: {layout: 'diff, flagz'}",
        "flags: {cpu: {carry_forward: true}}",
        "component_management: {individual_components: [{name: x}]}",
    ],
    ids=lambda text: text[-20:],
)
def test_the_schema_refuses_a_mistake(root, text):
    validator = Draft202012Validator(load(root / "tools/codecov.schema.yml"))
    assert validator.is_valid(load(root / "codecov.yml"))
    assert not validator.is_valid(load(text))
