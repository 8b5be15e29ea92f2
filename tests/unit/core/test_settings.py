import re
from pathlib import Path

import pytest

from ampcheck.errors import UsageError
from ampcheck.options import OPTIONS
from ampcheck.settings import Settings, load_settings
from ampcheck.tolerances import BOUNDS, PRECISIONS, load_tolerances

PAGE = Path(__file__).parents[3] / "docs/settings.md"


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, **options):
        (tmp_path / "pyproject.toml").write_text(f"[tool.ampcheck]\n{text}\n")
        return load_settings(tmp_path, options)

    return write_and_load


def test_the_command_line_overrides_the_project_which_overrides_the_defaults(load):
    found = load('seed = 3\nsteps = 30\ndevice = "CPU"', seed=0, steps=None)
    assert (found.seed, found.steps, found.device, found.tier) == (0, 30, "cpu", "pr")


def test_paths_are_relative_to_the_nearest_project_or_to_the_command(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    inner = tmp_path / "数据 here"
    (inner / "deep").mkdir(parents=True)
    (tmp_path / "pyproject.toml").write_text("[tool.ampcheck]\nseed = 5")
    (inner / "pyproject.toml").write_text('[tool.ampcheck]\ndata = "a.txt"\ntokenizer = "~/t.json"')
    found = load_settings(inner / "deep")
    assert (found.seed, found.data, found.results) == (0, inner / "a.txt", inner / "amp-results")
    assert found.tokenizer == Path("/home/someone/t.json")
    assert load_settings(inner, {"data": "b.txt"}).data == Path("b.txt")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("sead = 1", "sead is not a setting. Did you mean seed?"),
        ("SEED = 1", "Did you mean seed?"),
        ("data-cache = false", "Did you mean data_cache?"),
        ("xyz = 1", "The keys are device,"),
        ("seed = -1", "seed=-1 must be a whole number"),
        ("seed = true", "seed=True must be a whole number"),
        ('seed = "1"', "2,147,483,647, without quotes"),
        ("steps = 19", "steps=19 must be a whole number from 20"),
        ("steps = 1_000_001", "to 1,000,000"),
        ('device = "tpu"', "must be auto or gpu or cpu"),
        ('tier = ["pr"]', "must be pr or full"),
        ('strict = "yes"', "must be true or false"),
        ('results = ""', "must be a path"),
        ('data = "a\\u0000b"', "must be a path"),
        ("validation_fraction = 1", "between 0 and 1"),
        ("stall_seconds = nan", "stall_seconds=nan"),
        ('tokenizer = "t.json"', "give one, with --data"),
        ("seed = ", "is not valid TOML"),
        ("tolerances = 0.1", "a path or a table"),
        ('tolerances = "absent.toml"', "absent.toml: No such file"),
        ("tolerances.bf16.O2.gradiant = 1", "bf16.O2.gradiant is unknown"),
        ("tolerances.bf16.gradient = 1", "bf16.gradient is in no known table"),
        ("tolerances.model.bf16.O2.gradient = 1", "is in no known table"),
        ("tolerances.fp32.gradient = -1", "must be a finite number"),
        ("tolerances.fp32.gradient = inf", "must be a finite number"),
        ("tolerances.fp32.gradient = nan", "must be a finite number"),
        ('tolerances.fp32.gradient = "1"', "must be a finite number"),
        ("tolerances.version = 2", "Write version = 1"),
    ],
)
def test_a_bad_key_or_value_is_named(load, text, said):
    with pytest.raises(UsageError, match=re.escape(said)):
        load(text)


@pytest.mark.parametrize(
    "text",
    ["[tool]\nampcheck = 1", "[ampcheck]\nseed = 1", "[tool.AmpCheck]\n", "[tools.amp-check]\n"],
    ids=["no table", "outside tool", "capitals", "misspelled"],
)
def test_a_table_with_nearly_the_right_name_is_not_passed_over(tmp_path, text):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(UsageError, match=re.escape("[tool.ampcheck]")):
        load_settings(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = "# 设置\r\n[tool.ampcheck]\r\nseed = 7\r\n"
    (tmp_path / "pyproject.toml").write_bytes(text.encode(encoding))
    assert load_settings(tmp_path).seed == 7


def test_a_file_in_a_legacy_encoding_says_so(tmp_path):
    (tmp_path / "pyproject.toml").write_bytes("# 设置".encode("gbk"))
    with pytest.raises(UsageError, match="save it as UTF-8"):
        load_settings(tmp_path)


def test_the_suite_has_every_bound_for_every_precision():
    tables = load_tolerances().tables
    assert all(set(tables[precision]) == set(BOUNDS) for precision in PRECISIONS)


def test_tolerances_replace_only_what_they_name(load, tmp_path):
    (file := tmp_path / "mine.toml").write_text("[bf16.O2]\nupdate = 77")
    text = "tolerances.bf16.O2 = {gradient = 55, update = 66}\n"
    text += "tolerances.model.mine.bf16.O2.gradient = 88"
    found, default = load(text, tolerances=file).tolerances, load_tolerances()
    general = {**default.bounds("bf16", "O2"), "gradient": 55, "update": 77}
    general["gradient_floors"] = 0  # a written bound binds, whatever the floor
    assert found.bounds("bf16", "O2", "other") == general
    assert found.bounds("bf16", "O2", "mine") == {**general, "gradient": 88}
    assert found.bounds("bf16", "O1", "mine") == default.bounds("bf16", "O1")


def test_a_general_bound_replaces_a_model_s_from_an_earlier_file(load, tmp_path):
    (file := tmp_path / "mine.toml").write_text("[fp32]\ngradient = 3")
    found = load("tolerances.model.mlp.fp32 = {gradient = 1, update = 2}", tolerances=file)
    bounds = found.tolerances.bounds("fp32", None, "mlp")
    assert (bounds["gradient"], bounds["update"]) == (3, 2)


def test_the_flags_that_repeat_a_case_hold_all_that_changes_its_verdict(load, tmp_path):
    (file := tmp_path / "mine.toml").write_text("")
    found = load("seed = 4", seed=0, data="my text", tolerances=file, results="elsewhere")
    assert found.flags() == ["--seed 0", "--data 'my text'", f"--tolerances {file}"]
    assert Settings().flags() == []


def test_every_key_and_option_is_documented(pytestconfig, command, capsys):
    page = PAGE.read_text()
    options = {f"--{name.replace('_', '-')}" for name in vars(pytestconfig.option)}
    words = {option for option in options if option.startswith("--amp-")} | set(OPTIONS)
    for name in ("run", "list"):
        with pytest.raises(SystemExit):
            command(name, "--help")
        words |= set(re.findall(r"\[(--[a-z-]+)", capsys.readouterr().out))
    assert {"--amp-shard", "--json", "--words", "seed"} < words
    assert sorted(word for word in words if not re.search(f"`{word}[` ]", page)) == []


def test_the_documented_files_are_valid(tmp_path):
    project, bounds = re.findall(r"```toml\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (tmp_path / "pyproject.toml").write_text(project)
    (tmp_path / "bounds.toml").write_text(bounds)
    found = load_settings(tmp_path, {"tolerances": tmp_path / "bounds.toml"})
    assert (found.steps, found.tolerances.bounds("fp16", "O1", "mine")["loss_rtol"]) == (40, 0.004)


def test_fixed_bugs_are_a_list_in_the_project_and_have_commas_on_the_command_line(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.ampcheck]\nfixed_bugs = ["one"]')
    assert load_settings(tmp_path).fixed_bugs == ("one",)
    found = load_settings(tmp_path, {"fixed_bugs": "two, three"})
    assert found.command("mlp") == "ampcheck run mlp --fixed-bugs two,three"
    with pytest.raises(UsageError, match="a list of known bugs"):
        load_settings(tmp_path, {"fixed_bugs": [1]})
