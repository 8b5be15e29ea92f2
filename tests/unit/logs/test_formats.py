"""Each format gives its curve, however the file was saved."""

import bz2
import gzip
import lzma
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ampcheck.errors import UsageError

LOSSES = "8.5498 7.3626 6.3905 5.5946 4.943 4.4096 3.9728 3.6152 3.3224 3.0827 2.8864 2.7257"
TABLES = ["plain.csv", "tensorboard.csv", "visualdl.tsv", "wandb.csv"]
TEXTS = ["hf_trainer.log", "megatron.log", "paddlenlp.log", "torchtitan.log", "workerlog.0"]
ALL = [*TABLES, *TEXTS, "trainer_state.json"]


def expected(name):
    points = enumerate(map(float, LOSSES.split()), 1)
    return [point for point in points if (name, point[0]) != ("megatron.log", 4)]


def before_each_line(prefix):
    return lambda text: re.sub("(?m)^", prefix, text)


SAVINGS = {
    "utf-8-bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gbk": lambda text: f"训练日志\n{text}".encode("gbk"),
    "cp1252": lambda text: f"Résumé\n{text}".encode("cp1252"),
    "broken-character": lambda text: "█é".encode()[:-1] + f"\n{text}".encode(),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no-last-line-end": str.rstrip,
    "trailing-spaces": lambda text: text.replace("\n", " \n"),
    "upper-case": lambda text: re.sub(r"\x1b\[\d+m", "", text).upper(),
    "title": lambda text: f"Training loss\nLoss per step\nExported,2025-03-02\n\n{text}",
    "fence": lambda text: f"```\n{text}\n```\n",
    "github": before_each_line("2025-03-02T10:00:00.1234567Z "),
    "gh-cli": before_each_line("test\tRun tests\t2025-03-02T10:00:00.1234567Z "),
    "gitlab": before_each_line("2025-03-02T10:00:00.123456Z 01O "),
    "jenkins": before_each_line("[2025-03-02T10:00:00.123Z] "),
    "clock": before_each_line("10:00:00  "),
    "syslog": before_each_line("Mar 02 10:00:00 "),
    "colour": before_each_line("\x1b[0m"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "bzip2-1": lambda text: bz2.compress(text.encode(), 1),
    "rotated": lambda text: bytes(70_000) + text.encode(),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
}


@pytest.mark.parametrize("name", ALL)
def test_the_command_prints_the_curve(command, formats, name):
    status, out, _ = command("curve", formats / name)
    assert status == 0
    assert out == "step,loss\n" + "".join(f"{step},{loss}\n" for step, loss in expected(name))


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_way_of_saving_changes_no_curve(read, formats, saving):
    for name in ALL:
        text = (formats / name).read_bytes().decode()
        assert list(read(SAVINGS[saving](text))) == expected(name), name


@pytest.mark.parametrize("name", TABLES + TEXTS)
def test_decimal_commas(read, formats, name):
    text = (formats / name).read_bytes().decode()
    curve = read(
        re.sub(r"(?<=\d)\.(?=\d)", ",", text.replace(",", ";") if name in TABLES else text)
    )
    assert list(curve) == expected(name)
    assert any("commas are read as decimal marks" in notice for notice in curve.notices)


@pytest.mark.parametrize("name", ALL)
def test_a_nan_is_kept(shown, formats, name):
    text = re.sub(r"6\.3905(00E\+00)?", "NaN", (formats / name).read_bytes().decode())
    assert " 2:7.3626 3:nan " in shown(text)


@settings(
    max_examples=80,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.sampled_from(ALL), st.integers(0, 1400), st.integers(0, 900), st.binary(max_size=6))
def test_damage_gives_a_curve_or_a_message(read, formats, name, start, length, junk):
    content = (formats / name).read_bytes()
    try:
        steps = [step for step, _ in read(content[:start] + junk + content[start + length :])]
    except UsageError:
        return
    assert steps
    assert steps == sorted(set(steps))
