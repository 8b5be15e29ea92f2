"""A product's dtype is the op's own, whatever the bias then makes of it."""

from pathlib import Path

import pytest

from ampcheck.launch import Job


@pytest.fixture(scope="module")
def found(launcher, tmp_path_factory):
    target = f"{Path(__file__).with_name('products_on_rank.py')}:run"
    return next(iter(launcher.run(Job(target, {}, 1, tmp_path_factory.mktemp("products")))))


@pytest.mark.parametrize("layer", ["legacy", "conv2d", "conv3d listed"])
def test_a_bias_that_promotes_the_output_does_not_hide_the_product(found, layer):
    assert found[layer] == {"products": [["BFLOAT16", True]], "output": "FLOAT32"}


def test_a_fused_linear_counts_once(found):
    assert found["fused"] == {"products": [["BFLOAT16", True]], "output": "BFLOAT16"}


@pytest.mark.parametrize("layer", ["legacy off", "conv2d off"])
def test_a_product_in_fp32_shows(found, layer):
    assert found[layer]["products"] == [["FLOAT32", True]]


def test_an_op_on_no_list_is_not_promised(found):
    assert found["conv3d"]["products"] == [["FLOAT32", False]]


@pytest.mark.parametrize("op", ["depthwise_conv2d", "conv3d"])
def test_o2_promises_an_unlisted_op_only_for_half_operands(found, op):
    half, after_fp32, black_listed = (seen["products"] for seen in found[f"{op} O2"])
    assert half == [["BFLOAT16", True]]
    assert after_fp32 == black_listed == [["FLOAT32", False]]


def test_watching_ops_does_not_break_jit_to_static(launcher, tmp_path):
    target = f"{Path(__file__).with_name('products_on_rank.py')}:compile_while_watched"
    assert list(launcher.run(Job(target, {}, 1, tmp_path))) == [True]
