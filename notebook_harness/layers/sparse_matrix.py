"""A sparse matrix in CSR or BSR form: checking one, and launching sparse.cu on it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from notebook_harness.cuda.poison import empty
from notebook_harness.errors import UsageError
from notebook_harness.layers.launching import WARP, Template
from notebook_harness.layers.sorting import launch_gather, launch_order
from notebook_harness.layers.strided import contiguous

#: A row gets more lanes only once each has about this many entries.
_ENTRIES_PER_LANE = 2


def _strides(matrix: np.ndarray) -> np.ndarray:
    return np.array(matrix.strides, np.int64) // matrix.itemsize


def launch_by_column(
    indices: np.ndarray, columns: int, indptr: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The stable order of entries by column, where each column starts in it, and, given `indptr`, their rows."""
    order, starts = launch_order(indices, True), empty(columns + 1, np.int32)
    owners, rows = (None, 0) if indptr is None else (empty(order.shape, np.int32), len(indptr) - 1)
    Template("sparse.cu", "transpose_structure", "false" if indptr is None else "true").per_thread(
        max(columns + 1, len(order)), starts, owners, order, indices, indptr, rows, columns, len(order)
    )
    return order, starts, owners


@dataclass(frozen=True)
class SparseMatrix:
    #: [entries, height, width]. CSR has blocks of 1 × 1.
    blocks: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray

    @classmethod
    def of(cls, data: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> Self:
        """Trusts its arguments, as far as `check` has passed them."""
        blocks = data.reshape(len(data), *(data.shape[1:] or (1, 1)))
        return cls(blocks, indices.astype(np.int32, copy=False), indptr.astype(np.int32, copy=False))

    @staticmethod
    def check(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> None:
        if data.ndim not in (1, 3) or 0 in data.shape[1:]:
            raise UsageError(f"sparse_data must be [entries] for CSR or [blocks, R, C] for BSR; got shape {data.shape}")
        if indices.shape != data.shape[:1]:
            raise UsageError(f"sparse_indices must hold a column for each of {len(data)} entries; got {indices.shape}")
        if indptr.ndim != 1 or not indptr.size:
            raise UsageError(f"sparse_indptr must be [rows + 1]; got shape {indptr.shape}")
        if (indptr[0], indptr[-1]) != (0, len(data)):
            ends = f"{indptr[0]} to {indptr[-1]}"
            raise UsageError(
                f"sparse_indptr must run from 0 to {len(data)}, the number of entries, but runs from {ends}"
            )
        for row in np.flatnonzero(indptr[1:] < indptr[:-1])[:1]:
            raise UsageError(f"sparse_indptr must not fall, but row {row} runs from {indptr[row]} to {indptr[row + 1]}")

    @property
    def rows(self) -> int:
        return (len(self.indptr) - 1) * self.blocks.shape[1]

    @property
    def owners(self) -> np.ndarray:
        """Each entry's block row."""
        return np.repeat(np.arange(len(self.indptr) - 1), np.diff(self.indptr))

    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of each stored value."""
        entry, i, j = np.indices(self.blocks.shape).reshape(3, -1)
        return self.owners[entry] * self.blocks.shape[1] + i, self.indices[entry] * self.blocks.shape[2] + j

    @property
    def _arguments(self) -> tuple[np.ndarray, ...]:
        return self.indices, self.indptr, np.array([len(self.indptr) - 1, *self.blocks.shape[1:]], np.int32)

    def launch_product(self, out: np.ndarray, dense: np.ndarray, lanes: int = 0) -> None:
        """out = dense · Sᵀ, for views with any strides. The lanes per output follow the matrix alone."""
        share = len(self.indices) // (max(len(self.indptr) - 1, 1) * _ENTRIES_PER_LANE)
        lanes = lanes or min(WARP, 1 << max(share.bit_length() - 1, 0))
        Template("sparse.cu", "sparse_product").per_thread(
            out.size * lanes, out, _strides(out), dense, _strides(dense), self.blocks, *self._arguments, lanes, out.size
        )

    def launch_value_gradient(self, grad: np.ndarray, dense: np.ndarray) -> np.ndarray:
        d_blocks = empty(self.blocks.shape, grad.dtype)
        Template("sparse.cu", "sparse_value_gradient").per_team(
            d_blocks.size, len(dense), True, d_blocks, grad, _strides(grad), dense, _strides(dense), *self._arguments
        )
        return d_blocks

    def launch_transposed(self, columns: int) -> "SparseMatrix":
        order, starts, owners = launch_by_column(self.indices, columns // self.blocks.shape[2], self.indptr)
        assert owners is not None
        return SparseMatrix(contiguous(launch_gather(self.blocks, order).mT), owners, starts)
