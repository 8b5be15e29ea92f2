import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ampcheck.cpu_half import cuda_kernels

NOT_ON_DENSE_TENSORS = re.compile(r"_sr|coo|csr|selected_rows|sparse|array|_combine_|beam_search")
OPS = """
    adaptive_avg_pool2d add add_n avg_pool2d avg_pool3d batch_norm bmm clip concat conv2d
    conv2d_depthwise conv2d_grouped conv3d cos cross_entropy cumsum divide dropout einsum embedding
    exp expand gather gelu gelu_tanh layer_norm layer_norm_half linear log log_softmax matmul max
    max_pool2d max_pool3d mean multiply pow relu repeat_interleave rsqrt scale sigmoid silu sin
    slice softmax sqrt stack subtract sum swiglu take_along_axis tanh tile topk transpose triu where
""".split()  # noqa: SIM905

MIXED = "mixed dtypes|The type of data we are trying to retrieve"


@pytest.fixture(scope="module")
def ops(probe):
    return probe("ops")[0]


@pytest.mark.parametrize("op", OPS)
def test_an_op_gives_the_rounded_fp32_result_both_ways(ops, rounded, op, half):
    if op == "linear" and not ops["has_fused_linear"]:
        pytest.skip("before Paddle 3.3, linear is two kernels")
    if (op, half) == ("repeat_interleave", "float16"):
        assert "no float16 kernel" in ops.error(f"both_ways/{op}/{half}")
        return
    forward, backward = ops[f"both_ways/{op}/{half}"]
    expected_dtypes = {
        "batch_norm": [half, "float32", "float32"],
        "cross_entropy": ["float32" if half == "bfloat16" else half, half],
        "topk": [half, "int64"],
    }
    assert [dtype for dtype, *_ in forward] == expected_dtypes.get(op, [half])
    for dtype, result, wide in forward:
        assert_array_equal(result, rounded(wide, dtype))
    for input_dtype, dtype, gradient, wide in backward:
        assert dtype == input_dtype
        assert wide.any()
        assert_array_equal(gradient, rounded(wide, dtype))


def test_cross_entropy_has_a_gradient(ops, half):
    logits, dtype, gradient = ops[f"cross_entropy_layer/{half}"]
    softmax = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert dtype == half
    np.testing.assert_allclose(gradient, (softmax - np.eye(8)[[0, 3, 7, 1, 1, 2]]) / 6, atol=1e-3)


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_nan_or_infinite_logits_give_nan_in_their_own_row(ops, dtype, axis):
    loss, softmax, gradient = ops[f"spoilt_logits/{dtype}/{axis}"]
    assert np.isnan(loss).tolist() == [False, True, True, True, False, False]
    assert np.isnan(softmax).sum(1).tolist() == [0, 16, 16, 16, 0, 16]
    assert np.isnan(gradient[:5]).sum(1).tolist() == [0, 16, 16, 16, 0]


@pytest.mark.parametrize("op", ["matmul", "linear", "conv2d"])
@pytest.mark.parametrize("second", ["float32", "other"])
def test_mixed_dtypes_are_refused(ops, op, half, second):
    assert re.search(MIXED, ops.error(f"mixed/{op}/{half}/{second}"))


@pytest.mark.parametrize("op", ["prelu", "lerp", "scatter", "relu_grad"])
def test_other_ops_refuse_mixed_dtypes_too(ops, op, half):
    assert [bool(re.search(MIXED, error)) for error in ops[f"mixed_elsewhere/{op}/{half}"]] == [
        True
    ] * 2


def test_the_squared_norm_squares_in_half(ops, rounded, half):
    cases = ops[f"squared_l2_norm/{half}"]
    for x, norm in cases:
        assert norm.item() == rounded(rounded(x * x, half).sum(dtype=np.float64), half)
    if half == "float16":
        assert [norm.item() for _, norm in cases[1:]] == [0, np.inf]


def test_an_embedding_adds_its_gradient_in_half(ops, rounded, half):
    upstream, gradient = ops[f"repeated_token/{half}"]
    expected = np.zeros((3, 8), np.float32)
    for row in upstream[:200]:
        expected[1] = rounded(expected[1] + row, half)
    assert_array_equal(gradient, expected)
    assert (gradient[1] != rounded(upstream[:200].sum(0), half)).any()


def test_gradients_accumulate_with_rounding_and_a_master_without(ops, rounded, half):
    parts, gradient, master, master_after = ops[f"accumulated/{half}"]
    assert_array_equal(gradient, rounded(parts[0] + parts[1], half))
    assert_array_equal(master_after, master + parts[0])


def test_in_place_ops_write_through_views_and_keep_the_rest(ops, half):
    before, after, same_memory = ops[f"in_place/{half}"]
    expected = before.copy()
    expected[:, 2:4] *= 2
    np.fill_diagonal(expected, 7)
    assert_array_equal(after, expected)
    assert same_memory


def test_empty_tensors_keep_their_dtype(ops, half):
    assert ops[f"empty/{half}"] == [[half, [0, 3]], [half, [0, 8]]]


def test_op_statistics_count_half_kernels_as_half(ops, half):
    counts = ops[f"statistics/{half}"]
    assert counts["matmul_v2"] == {"float16": "1,0,0,0", "bfloat16": "0,1,0,0"}[half]
    assert counts["softmax"] == "0,0,1,0"


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_auto_cast_follows_its_lists_and_spares_ops_without_a_half_kernel(ops, half, level):
    exp = "float32" if level == "O1" else half
    assert ops[f"auto_cast/{half}/{level}"] == [half, half, exp, "float32"]


def test_linear_keeps_its_bias_in_half_where_a_cuda_build_fuses_it(ops, half):
    assert ops[f"linear_with_bias/{half}"] == (half if ops["has_fused_linear"] else "float32")


def test_static_graphs_get_the_same_list(ops, half):
    unsupported = ops[f"static_list/{half}"]
    assert {"inverse", "reduce_amax"} <= set(unsupported)
    assert ("expand_as_v2" in unsupported) == (half == "float16")
    assert not {"matmul_v2", "relu", "elementwise_add"} & set(unsupported)


def test_an_op_without_a_cuda_kernel_raises_unless_auto_cast_keeps_it_in_fp32(ops, half):
    error = ops.error(f"without_kernel/{half}/plain")
    assert f"(NotFound) `amax` has no {half} kernel on CUDA" in error
    assert "2024-11-20" in error
    expanded = "float32" if half == "float16" else half
    assert ops[f"without_kernel/{half}/auto_cast"] == ["float32", expanded, half]


def test_the_table_of_cuda_kernels_names_real_ops_and_follows_the_version(ops, half):
    assert cuda_kernels.missing(half, "3.3.1") <= set(ops["kernel_dtypes"])
    added = cuda_kernels.missing(half, "3.3.1") - cuda_kernels.missing(half, "0.0.0")
    assert ("repeat_interleave" in added) == (half == "float16")


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize(("labels", "shares"), [("hard", [1, 0]), ("soft", [0.5, 0.5])])
def test_logits_may_be_any_distance_apart(ops, axis, labels, shares):
    loss, softmax, log_softmax = ops[f"distant_logits/{axis}/{labels}"]
    logits = np.array([[0, 300, 300], [1, 2, 3], [-80, 0, -np.inf]])
    expected = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    assert_allclose(loss, -expected[:, :2] @ shares, rtol=1e-5)
    assert_allclose(log_softmax, expected, rtol=1e-5, atol=1e-30)
    assert_allclose(softmax, np.exp(expected).astype("float32"), rtol=1e-5)


@pytest.mark.parametrize(("shape", "ddof"), [((3, 4), 1), ((3, 4, 2, 2), 1), ((10240, 4), 0)])
def test_the_running_variance_is_unbiased_where_cudnn_computes_it(ops, shape, ddof):
    rows, variance = ops[f"running_variance/{shape}"]
    assert_allclose(variance, 0.25 + 0.75 * rows.var(0, float, ddof=ddof), rtol=1e-5)


def test_every_op_on_dense_tensors_has_a_half_kernel(ops, half):
    kernels = ops["kernel_dtypes"]
    lacking = [op for op, dtypes in kernels.items() if "float32" in dtypes and half not in dtypes]
    missing = cuda_kernels.missing(half, "3.3.1")
    lacking = [op for op in lacking if op.removesuffix("_grad") not in missing]
    assert len(kernels) > 1000
    assert [op for op in lacking if not NOT_ON_DENSE_TENSORS.search(op)] == []


def test_fused_tensors_share_their_buffer(ops, half):
    before, after = ops[f"fused_buffer/{half}"]
    assert_array_equal(after, np.multiply(before, 2))


def test_indexing_reads_and_writes_the_right_values(ops, rounded, half):
    x, picked, gradient, changed = ops[f"indexing/{half}"]
    assert_array_equal(picked, x[[4, 1], 2:5])
    assert gradient.sum() == gradient[[4, 1], 2:5].sum() == 6
    expected = x.copy()
    expected[[0, 5], 1], expected[2] = 0.1, 0.3
    assert_array_equal(changed, rounded(expected, half))
