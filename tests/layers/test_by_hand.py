"""Edges that the golden values and torch leave open, with answers worked out from the definitions."""

import numpy as np
import pytest
from scipy import sparse, stats

from notebook_harness import layers

NAN, INF = np.nan, np.inf


def floats(values):
    return np.array(values, np.float32)


def ints(values):
    return np.array(values, np.int32)


def test_dilation_pads_with_zero_and_a_border_win_feeds_only_the_weight(form):
    out, pullback = form(layers.Dilation2d(floats([[[1, 0]]]), padding=(0, 1, 0, 0))).vjp(floats([[[[-5, -4]]]]))
    gradients = pullback(floats([[[[10, 100]]]]))
    assert out.ravel().tolist() == [1, -4]
    assert gradients.inputs[0].ravel().tolist() == [100, 0]  # the tie goes to the first tap
    assert gradients.weights["weight"].ravel().tolist() == [110, 0]


def test_dilation_strides_down_the_rows(form):
    layer = layers.Dilation2d(floats([[[0], [10]]]), strides=(2, 1))
    assert form(layer)(floats([1, 2, 30, 4, 5]).reshape(1, 1, 5, 1)).ravel().tolist() == [12, 30]


def test_without_an_out_dtype_operands_take_the_first_ones_type(form):
    out = form(layers.Dilation2d())(floats([[[[1]]]]), np.array([[[0.5]]]))
    assert (out.dtype, out.item()) == (np.float32, 1.5)


@pytest.mark.parametrize(
    ("ascending", "expected"), [(True, [5, 1, 3, 0, 4, 7, 2, 6]), (False, [2, 6, 7, 0, 4, 1, 3, 5])]
)
def test_sorting_is_stable_both_ways_with_signed_zeros_equal_and_nan_largest(form, ascending, expected):
    data = floats([2, 0.0, NAN, -0.0, 2, -INF, NAN, INF])
    assert form(layers.Argsort(is_ascend=ascending))(data).tolist() == expected


@pytest.mark.parametrize("n", [255, 256, 257, 513, 4099])
def test_long_sorts_keep_ties_in_order(form, n):
    data = np.random.default_rng(n).integers(-9, 9, n) + 2**60  # too close for a float to tell apart
    assert form(layers.Argsort(is_ascend=False))(data).tolist() == sorted(range(n), key=lambda i: -int(data[i]))


def test_topk_below_one_takes_the_whole_axis(form):
    values, indices = form(layers.TopK(0, axis=0, is_ascend=True, dtype="int64"))(floats([[3, 1], [2, 1], [4, 0]]))
    assert values.tolist() == [[2, 0], [3, 1], [4, 1]]
    assert (indices.tolist(), indices.dtype) == ([[1, 2], [0, 0], [2, 1]], np.int64)


def test_topk_gives_only_what_is_asked_and_scatters_the_gradient(form):
    data = floats([[5, 7, 5, 1]])
    assert form(layers.TopK(2, ret_type="indices"))(data).tolist() == [[1, 0]]
    values, pullback = form(layers.TopK(2, ret_type="values")).vjp(data)
    assert values.tolist() == [[7, 5]]
    assert pullback(floats([[10, 20]])).inputs[0].tolist() == [[20, 10, 0, 0]]


#: [[2, 0, 1 + 4], [0, 0, 0], [0, 3, 0 stored]]: unsorted, with a duplicate, an empty row and a stored zero.
CSR = floats([1, 2, 4, 3, 0]), ints([2, 0, 2, 1, 2]), ints([0, 3, 3, 5])


def test_csr_with_gaps_duplicates_and_an_empty_row(form):
    data = floats([[1, 10, 100], [2, 0, -1]])
    out, pullback = form(layers.SparseDense()).vjp(data, *CSR)
    assert out.tolist() == [[502, 0, 30], [-1, 0, 0]]
    d_data, d_values, *structure = pullback(floats([[1, 7, 2], [0, 7, 1]])).inputs
    assert d_data.tolist() == [[2, 6, 5], [0, 3, 0]]
    assert (d_values.tolist(), structure) == ([100, 1, 100, 20, 199], [None, None])
    assert form(layers.SparseDense(sparse_lhs=True))(data, *CSR).tolist() == [[502, -1], [0, 0], [30, 0]]


def test_bsr_with_tall_blocks(form):
    blocks = floats([[[1, 2], [3, 4]]])  # at block row 1, block column 1
    out = form(layers.SparseDense())(floats([[7, 7, 1, 10]]), blocks, ints([1]), ints([0, 0, 1]))
    assert out.tolist() == [[0, 0, 21, 43]]


def test_a_matrix_without_entries_gives_zeros(form):
    out, pullback = form(layers.SparseDense()).vjp(floats([[1, 2]]), floats([]), ints([]), ints([0, 0]))
    assert (out.tolist(), pullback(floats([[1]])).inputs[0].tolist()) == ([[0]], [[0, 0]])


def test_padding_keeps_the_product_and_leaves_empty_rows_empty(form):
    values, indices, indptr = padded = layers.pad_sparse(*CSR)
    assert indptr.tolist() == [0, 32, 32, 64]
    assert values.tolist() == [1, 2, 4, *[0] * 29, 3, *[0] * 31]
    assert indices.tolist() == [2, 0, 2, *[0] * 29, 1, 2, *[0] * 30]
    assert form(layers.SparseDensePadded())(floats([[1, 10, 100]]), *padded).tolist() == [[502, 0, 30]]
    with np.errstate(invalid="ignore"):
        np.testing.assert_equal(form(layers.SparseDensePadded())(floats([[INF, 1, 1]]), *padded), [[NAN, 0, NAN]])


def test_sparse_transpose_keeps_duplicates_and_stored_zeros(form):
    transposed = form(layers.SparseTranspose())(*CSR)
    assert [part.tolist() for part in transposed] == [[2, 3, 1, 4, 0], [0, 2, 0, 0, 2], [0, 1, 2, 5]]


def test_sparse_transpose_agrees_with_scipy(form):
    rng = np.random.default_rng(0)
    matrix = sparse.csr_array(rng.random((60, 60), np.float32) * (rng.random((60, 60)) < 0.2))
    expected = matrix.T.tocsr()
    got = form(layers.SparseTranspose())(matrix.data, matrix.indices, matrix.indptr)
    np.testing.assert_equal(got, (expected.data, expected.indices, expected.indptr))


def test_dropout_drops_its_share_and_backward_uses_the_same_mask(form):
    layer, x = form(layers.Dropout(0.25)), np.full((100, 100), 3, np.float32)
    y = layer(x)
    assert set(y.ravel()) == {0, 4}
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert np.array_equal(layer.backward(x, x).inputs[0], y)
    both = (y == 0) & (form(layers.Dropout(0.25, seed=1))(x) == 0)
    assert both.mean() == pytest.approx(0.25**2, abs=0.01)
    assert [form(layers.Dropout(rate))(x).mean() for rate in (0, 1)] == [3, 0]


def test_noise_is_normal_and_independent(form):
    z = (form(layers.GaussianNoise(0.5))(np.full(10_000, 3, np.float32)) - 3) / 0.5
    assert stats.kstest(z, "norm").pvalue > 0.01
    assert abs(np.corrcoef(z[1:], z[:-1])[0, 1]) < 0.04


def test_attention_averages_the_past_and_never_reads_the_future():
    zeros, value = np.zeros((40, 2), np.float32), np.arange(80, dtype=np.float32).reshape(40, 2)
    value[35:] = NAN
    out = layers.CausalAttention()(zeros, zeros, value)
    np.testing.assert_allclose(out[:35], [[i, i + 1] for i in range(35)], rtol=1e-6)


@pytest.mark.parametrize("layer", [layers.ReLU(), layers.Sigmoid(), layers.Softplus(), layers.Max(), layers.Softmax()])
def test_a_nan_is_never_swallowed(form, layer):
    with np.errstate(invalid="ignore"):
        assert np.isnan(form(layer)(floats([1, NAN, 2]))).any()


def test_a_masked_logit_gets_no_probability(form):
    assert form(layers.LogSoftmax())(floats([-INF, 3])).tolist() == [-INF, 0]
    assert form(layers.CrossEntropyLoss())(floats([[-INF, 3], [1, 2]]), ints([1, -100])) == 0


@pytest.mark.parametrize("axis", [0, 1])
def test_sums_long_enough_to_be_cut_into_pieces(axis):
    x = np.moveaxis(np.arange(3 * 9001, dtype=np.float64).reshape(9001, 3), 0, axis)
    assert layers.Mean(axis)(x).tolist() == pytest.approx([13500, 13501, 13502], rel=1e-14)
    assert layers.Max(axis)(x).tolist() == [27000, 27001, 27002]


def test_an_empty_sum_is_zero(form):
    assert form(layers.Sum(1))(np.ones((2, 0), np.float32)).tolist() == [0, 0]


def test_an_activation_shows_its_value_and_derivative():
    (plot,) = layers.Square().exhibits(layers.Square.spec()).plots
    assert {series.label: (series.x[0], series.y[0]) for series in plot.series} == {
        "value": (-4, 16),
        "derivative": (-4, -8),
    }
