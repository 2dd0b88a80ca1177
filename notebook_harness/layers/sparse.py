"""Sparse products and transposes, and embedding."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from notebook_harness.core.inputs import Input, Sizes
from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.errors import UsageError
from notebook_harness.layers.base import FEW, BuiltIn, random_weight, require, require_setting, require_within
from notebook_harness.layers.launching import WARP, Template
from notebook_harness.layers.sorting import launch_gather, launch_order, launch_scatter
from notebook_harness.layers.sparse_matrix import SparseMatrix, launch_by_column

_STRUCTURE = ("sparse_indices", "sparse_indptr")


def pad_sparse(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> tuple[np.ndarray, ...]:
    """The same CSR or BSR matrix as `SparseDensePadded` takes it: zero blocks at column 0 fill out each row."""
    data, indices, indptr = map(np.asarray, (data, indices, indptr))
    SparseMatrix.check(data, indices, indptr)
    added = -np.diff(indptr).astype(np.int64) % WARP
    places = np.repeat(indptr[1:], added).astype(np.int64)
    ends = indptr + np.concatenate([[0], np.cumsum(added)])
    return np.insert(data, places, 0, 0), np.insert(indices, places, 0), ends.astype(indptr.dtype)


def _matrix(columns: int | str, block: tuple[int, ...] = (), multiple: int = 1) -> list[Input]:
    """Columns come unsorted and repeat, rows differ in length, and from three rows on one is empty."""

    def indptr(rng: np.random.Generator, sizes: Sizes) -> np.ndarray:
        cuts = rng.integers(0, sizes["entries"] // multiple + 1, sizes["offsets"] - 2) * multiple
        cuts[1:2] = cuts[:1]
        return np.sort([0, *cuts, sizes["entries"]])

    def indices(rng: np.random.Generator, sizes: Sizes) -> np.ndarray:
        return rng.integers(0, sizes["offsets"] - 1, sizes["entries"])

    square = Input(("entries",), "int32", make=indices)
    picked = Input(("entries",), "int32", low=0, high=columns) if columns else square
    return [Input(("entries", *block)), picked, Input(("offsets",), "int32", make=indptr)]


@dataclass(eq=False)
class SparseDense(BuiltIn, op="sparse_dense"):
    """out = data · Sᵀ, or with `sparse_lhs` S · dataᵀ

    data is [m, k] and S is [n, k]. In CSR form sparse_data is [entries], in BSR form [blocks, R, C].
    sparse_indices holds each one's column, and row r owns those from sparse_indptr[r] up to sparse_indptr[r + 1].
    Columns need not be sorted, and duplicates add up.
    """

    sparse_lhs: bool = False
    integer_operands = _STRUCTURE
    #: Lanes per output, or 0 to follow the rows' mean length.
    lanes = 0

    def check(self, data: np.ndarray, values: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> None:
        SparseMatrix.check(values, indices, indptr)
        width = math.prod(values.shape[2:])
        rule = "data [m, k]" + (f" with k a multiple of the blocks' width, {width}" if width > 1 else "")
        require(data.ndim == 2 and data.shape[1] % width == 0, self, rule, data, values)
        require_within(self, "sparse_indices", indices, data.shape[1] // width)

    def _sided(self, matrix: np.ndarray) -> np.ndarray:
        return matrix.T if self.sparse_lhs else matrix

    def formula(
        self, data: np.ndarray, sparse_data: np.ndarray, sparse_indices: np.ndarray, sparse_indptr: np.ndarray
    ) -> np.ndarray:
        matrix = SparseMatrix.of(sparse_data, sparse_indices, sparse_indptr)
        (rows, columns), out = matrix.cells(), np.zeros((matrix.rows, len(data)), data.dtype)
        np.add.at(out, rows, sparse_data.reshape(-1, 1) * data.T[columns])
        return self._sided(out.T)

    def formula_backward(self, grad: np.ndarray, data: np.ndarray, values: np.ndarray, *structure: np.ndarray) -> tuple:
        (rows, columns), g = SparseMatrix.of(values, *structure).cells(), self._sided(grad).T
        d_data = np.zeros(data.T.shape, data.dtype)
        np.add.at(d_data, columns, values.reshape(-1, 1) * g[rows])
        return d_data.T, (g[rows] * data.T[columns]).sum(1).reshape(values.shape)

    def launch(self, data: np.ndarray, *sparse: np.ndarray) -> np.ndarray:
        matrix = SparseMatrix.of(*sparse)
        out = empty((matrix.rows, len(data)) if self.sparse_lhs else (len(data), matrix.rows), data.dtype)
        matrix.launch_product(self._sided(out), data, self.lanes)
        return out

    def launch_backward(self, grad: np.ndarray, data: np.ndarray, *sparse: np.ndarray) -> tuple:
        matrix, d_data = SparseMatrix.of(*sparse), empty(data.shape, data.dtype)
        matrix.launch_transposed(data.shape[1]).launch_product(d_data, self._sided(grad))
        return d_data, matrix.launch_value_gradient(self._sided(grad), data).reshape(sparse[0].shape)

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        fixed = {"batch": [1, 4], "entries": [11], "offsets": [6]}
        variants = {
            "left": Spec(cls(True), [("batch", 7), *_matrix(7)], dims=fixed),
            "BSR": Spec(cls(), [("batch", 12), *_matrix(4, (2, 3))], dims=fixed),
            "BSR-left": Spec(cls(True), [("batch", 8), *_matrix(4, (3, 2))], dims=fixed),
        }
        sizes = {"batch": [1, 2, 3, 4, 33], "k": [1, 19, 257], "entries": [1, 13, 70, 300], "offsets": [2, 9, 34]}
        return Spec(cls(), [("batch", "k"), *_matrix("k")], dims=sizes, variants=variants)


@dataclass(eq=False)
class SparseDensePadded(SparseDense, op="sparse_dense_padded"):
    """out = data · Sᵀ, where each of S's block rows holds a multiple of 32 blocks, for a warp to share.

    The operands are those of sparse_dense. `nh.layers.pad_sparse` pads a matrix, with zero blocks at column 0;
    so an infinity or NaN in data's first columns makes NaN of the padded rows' outputs.
    """

    lanes = WARP

    def __post_init__(self) -> None:
        require_setting(not self.sparse_lhs, self, "sparse_lhs", "False: use SparseDense for the other side")

    def check(self, data: np.ndarray, values: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> None:
        super().check(data, values, indices, indptr)
        for row in np.flatnonzero(np.diff(indptr) % WARP)[:1]:
            raise UsageError(
                f"{self.title()} needs a multiple of {WARP} blocks in each row, but row {row} has "
                f"{indptr[row + 1] - indptr[row]}. nh.layers.pad_sparse pads a matrix."
            )

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        fixed = {"batch": [1, 2], "entries": [64], "offsets": [4]}
        variants = {"BSR": Spec(cls(), [("batch", 12), *_matrix(4, (2, 3), WARP)], dims=fixed)}
        sizes = {"batch": [1, 2, 4, 9], "k": [1, 19, 257], "entries": [96, 160, 320], "offsets": [2, 6, 18]}
        return Spec(cls(), [("batch", "k"), *_matrix("k", (), WARP)], dims=sizes, variants=variants)


@dataclass
class SparseTranspose(BuiltIn, op="sparse_transpose"):
    """(sparse_data, sparse_indices, sparse_indptr) of Sᵀ, for a square CSR matrix S.

    It is a stable sort of the entries by column. Duplicates and stored zeros stay.
    """

    integer_operands = _STRUCTURE

    def check(self, values: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> None:
        require(values.ndim == 1, self, "CSR, whose sparse_data has one axis", values)
        SparseMatrix.check(values, indices, indptr)
        require_within(self, "a square matrix, with sparse_indices", indices, len(indptr) - 1)

    def output_names(self) -> tuple[str, ...]:
        return ("sparse_data", *_STRUCTURE)

    def formula(self, sparse_data: np.ndarray, sparse_indices: np.ndarray, sparse_indptr: np.ndarray) -> tuple:
        matrix = SparseMatrix.of(sparse_data, sparse_indices, sparse_indptr)
        order, counts = np.argsort(matrix.indices, kind="stable"), np.bincount(matrix.indices, minlength=matrix.rows)
        return sparse_data[order], matrix.owners[order].astype(np.int32), np.cumsum([0, *counts], dtype=np.int32)

    def formula_backward(self, grad: Any, values: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> np.ndarray:
        return grad[0][np.argsort(np.argsort(indices, kind="stable"))]

    def launch(self, *sparse: np.ndarray) -> tuple:
        matrix = SparseMatrix.of(*sparse)
        transposed = matrix.launch_transposed(matrix.rows)
        return transposed.blocks.ravel(), transposed.indices, transposed.indptr

    def launch_backward(self, grad: Any, *sparse: np.ndarray) -> np.ndarray:
        return launch_scatter(grad[0], launch_order(SparseMatrix.of(*sparse).indices, True))

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        sizes = {"entries": [1, 19, 33, 257, 1025], "offsets": [2, 9, 34, 300]}
        return Spec(cls(), _matrix(0), dims=sizes, batched=False)


@dataclass(eq=False)
class Embedding(BuiltIn, op="embedding"):
    """out[..., :] = weight[indices[...], :]

    indices has any shape, and weight is [vocabulary, width]. The gradients of repeated indices add up, in order.
    """

    weight: np.ndarray | None = None
    integer_operands = ("indices",)

    def check(self, indices: np.ndarray, weight: np.ndarray) -> None:
        require(weight.ndim == 2, self, "a weight [vocabulary, width]", weight)
        require_within(self, "indices", indices, len(weight))

    def formula(self, indices: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return np.take(weight, indices, 0)

    def formula_backward(self, grad: np.ndarray, indices: np.ndarray, weight: np.ndarray) -> tuple:
        d_weight = np.zeros_like(weight)
        np.add.at(d_weight, indices, grad)
        return None, d_weight

    def launch(self, indices: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return launch_gather(weight, indices.ravel().astype(np.int32)).reshape(*indices.shape, weight.shape[1])

    def launch_backward(self, grad: np.ndarray, indices: np.ndarray, weight: np.ndarray) -> tuple:
        order, starts, _ = launch_by_column(indices.ravel().astype(np.int32), len(weight))
        d_weight = empty(weight.shape, weight.dtype)
        Template("sparse.cu", "embedding_backward").per_element(
            d_weight, grad, order, starts, weight.shape[1], d_weight.size
        )
        return None, d_weight

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        held = Spec(cls(random_weight(rng, 11, 6)), [Input(("batch",), "int32", low=0, high=11)], dims=FEW)
        inputs = [Input(("batch", "tokens"), "int64", low=0, high="vocabulary"), ("vocabulary", "width")]
        sizes = {"tokens": [1, 3, 19, 257], "vocabulary": [1, 13, 300], "width": [1, 10, 33, 257]}
        return Spec(cls(), inputs, dims={**sizes, "batch": [1, 2, 3, 4, 33]}, variants={"held": held})
