import pytest

from ampcheck.cases.case import parse_case
from ampcheck.cases.names import Renames, from_paddlenlp
from ampcheck.errors import UsageError

PADDLENLP = {
    "llama_dygraph_auto_bs8_fp16_DP2-MP2-PP2": "llama-dp2-tp2-pp2-fp16-O2-mastergrad",
    "llm_gpt_dygraph_auto_bs8_fp32_DP2": "gpt-dp2-fp32",
    "llm_qwen_pir_auto_bs1_bf16_TP2_PP2": "qwen-tp2-pp2-bf16-O2-mastergrad-static",
    "llama_dy2st_auto_bs4_bf16_DP1-MP1-PP4-SD2": "llama-dp2-pp4-zero2-bf16-O2-mastergrad-static",
    "llama_dygraph_auto_bs4_fp32_DP2-SD2": "llama-dp4-zero2-fp32",
    "llama_align_dygraph_dy2st_pir_auto_bs2_fp32_DP2-MP2-PP1-SP": "llama-dp2-tp2-sp-fp32-static",
    "llama_align_dy2st_fthenb_and_vpp_auto_bs2_fp32_DP1-MP1-PP4": "llama-pp4-fp32-static-vpp",
}


@pytest.mark.parametrize(("theirs", "ours"), PADDLENLP.items())
def test_paddlenlp_names_are_read(theirs, ours):
    assert Renames().resolve(theirs) == parse_case(ours).name


@pytest.mark.parametrize(
    "name", ["llm_gpt_pir_auto_bs4_TP2", "llama_auto_fuse_ffn_fp32_MP2", "mine-dp2-fp32"]
)
def test_a_name_that_cannot_be_read_in_full_is_not_guessed(name):
    assert from_paddlenlp(name) is None
    assert Renames().resolve(name) == name


def test_renamings_chain_and_spelling_does_not_matter(tmp_path):
    path = tmp_path / "renames.toml"
    path.write_text('[renames]\nfirst = "MLP-mp2"\n"mlp-tp2-fp32" = "last"', encoding="utf-8-sig")
    assert Renames(path).resolve("first") == Renames(path).resolve("tp2_mlp") == "last"


BAD_FILES = {
    "circle": ('[renames]\na = "b"\nb = "a"', "a -> b -> a"),
    "not-toml": ("a -> b", "is not valid TOML"),
    "no-table": ('a = "b"', "should hold one table"),
    "not-a-name": ("[renames]\na = 1", "gives 1 as the new name of 'a'"),
    "newer": ("version = 2\n[renames]", "has version 2"),
}


@pytest.mark.parametrize(("text", "message"), BAD_FILES.values(), ids=list(BAD_FILES))
def test_a_bad_map_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "renames.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        Renames(tmp_path / "renames.toml")
