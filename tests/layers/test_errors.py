import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness import layers

X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("op", "attrs", "message"),
    [
        ("dilation2d", {"data_layout": "NHWC"}, "NHWC with HWI"),
        ("dilation2d", {"dilations": (0, 1)}, "dilations .* at least 1"),
        ("conv2d", {"padding": (1, 2, 3)}, "padding must be an integer, or 2 or 4"),
        ("conv2d", {"groups": 0}, "groups must be an integer, at least 1; got 0"),
        ("avg_pool2d", {"padding": 2}, "padding smaller than the pool"),
        ("topk", {"ret_type": "all"}, "ret_type must be .*; got 'all'"),
        ("topk", {"k": 1.5}, "k must be an integer"),
        ("argsort", {"dtype": "int8"}, "dtype must be int32 or"),
        ("argsort", {"is_ascend": "false"}, "is_ascend must be True or False; got 'false'"),
        ("sparse_dense_padded", {"sparse_lhs": True}, "use SparseDense"),
        ("multibox_prior", {"sizes": ()}, "sizes must be a list of positive numbers"),
        ("multibox_prior", {"steps": 0.5}, "steps must be two numbers"),
        ("multibox_transform_loc", {"variances": (1, 2)}, "four numbers"),
        ("non_max_suppression", {"iou_threshold": float("nan")}, "finite number"),
        ("dropout", {"rate": 50}, "rate must be a finite number from 0 to 1"),
        ("softplus", {"beta": 0}, "beta must be positive"),
        ("layer_norm", {"eps": -1}, "eps must be"),
        ("mse_loss", {"reduction": "avg"}, "reduction must be"),
        ("reshape", {"shape": (-1, -1)}, "at most once"),
        ("pad", {"margins": (1, 2)}, r"\(before, after\) pairs"),
        ("tile", {"reps": (0,)}, "at least 1"),
    ],
)
def test_invalid_attributes_are_refused_at_once(op, attrs, message):
    with pytest.raises(nh.UsageError, match=message):
        layers.CATALOGUE[op](**attrs)


@pytest.mark.parametrize(
    ("layer", "inputs", "message"),
    [
        (layers.Dense(), (X, np.ones((4, 5))), r"got shapes \(2, 3\) and \(4, 5\)"),
        (layers.Dense(), (X.astype(np.int32), X), "needs an out_dtype"),
        (layers.MaxPool2d(5), (np.ones((1, 1, 3, 3)),), "doesn't fit an image"),
        (layers.Add(), (X, X.T), "shapes that broadcast"),
        (layers.Add(), (X, X.astype(np.float64)), "float32 and float64"),
        (layers.Add(), (X,), r"takes \(a, b\)"),
        (layers.Sigmoid(), ([1, 2],), "needs floats for x, but got int64"),
        (layers.Bias(X[0], axis=0), (X,), "as long as axis 0"),
        (layers.Sum(2), (X,), r"axis 2, which an input of shape \(2, 3\) lacks"),
        (layers.Sum((1, -1)), (X,), "each axis once"),
        (layers.Mean(1), (X[:, :0],), "at least one value"),
        (layers.Concat(0), (X, X.T), "differ only along axis 0"),
        (layers.Crop(((2, 2),)), (X,), "as large as the margins"),
        (layers.Reshape((0, 2)), (X,), r"fills the shape \(0, 2\)"),
        (layers.Transpose((0, 0)), (X,), "each of x's once"),
        (layers.TopK(4), (X,), "at least k = 4 values"),
        (layers.BatchNorm(), (X,), "running_mean and running_var, or training=True"),
        (layers.BatchNorm(training=True), (X[:1],), "more than one value per channel"),
        (layers.Embedding(X), ([0, -1],), r"indices in \[0, 2\), but one is -1"),
        (layers.Embedding(X), ([0.0],), "needs integers for indices"),
        (layers.CrossEntropyLoss(), (X, [0, 3]), r"labels in \[0, 3\), but one is 3"),
        (layers.RotaryEmbedding(), (X,), "even depth"),
        (layers.GetValidCounts(score_index=3), (X[None],), "has a column 3"),
        (layers.NonMaxSuppression(), (np.ones((1, 2, 6)), [3]), r"valid_count in \[0, 3\), but one is 3"),
        (layers.SparseTranspose(), (X[0], [0, 1, 2], [0, 1, 3]), "a square matrix"),
        (layers.SparseTranspose(), (X[None], [0], [0, 1]), "needs CSR"),
        (layers.SparseDensePadded(), (X, X[0], [0, 1, 2], [0, 3]), "row 0 has 3. nh.layers.pad_sparse"),
        (layers.SparseDense(), (X, X, [0, 1], [0, 2]), r"sparse_data must be \[entries\]"),
        (layers.SparseDense(), (X, X[0], [0, 1], [0, 3]), "a column for each of 3 entries"),
        (layers.SparseDense(), (X, X[0], [0, 1, 3], [0, 3]), r"sparse_indices in \[0, 3\), but one is 3"),
        (layers.SparseDense(), (X, X[0], [0, 1, 2], [1, 3]), "from 0 to 3, .* but runs from 1 to 3"),
        (layers.SparseDense(), (X, X[0], [0, 1, 2], [0, 2]), "runs from 0 to 2"),
        (layers.SparseDense(), (X, X[0], [0, 1, 2], [0, 2, 1, 3]), "row 1 runs from 2 to 1"),
        (layers.SparseDense(), (X, X.T[None], [0], [0, 1]), "a multiple of the blocks' width, 2"),
    ],
)
def test_inputs_that_dont_fit_are_refused(form, layer, inputs, message):
    with pytest.raises(nh.UsageError, match=message):
        form(layer)(*inputs)


def test_only_the_attention_kernels_limit_the_depth():
    x = np.ones((1, 129), np.float32)
    with pytest.raises(nh.UsageError, match="depth of at most 128"):
        layers.CausalAttention()(x, x, x)
    assert layers.CausalAttention().independent_reference()(x, x, x).tolist() == x.tolist()
