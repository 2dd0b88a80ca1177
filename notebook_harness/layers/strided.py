"""Launching strided.cu. NumPy only describes the views: the kernels move the data."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from notebook_harness.cuda.poison import empty
from notebook_harness.errors import UsageError
from notebook_harness.layers.launching import BLOCK, WARP, Template, accumulator, blocks

#: As in strided.cu.
_MAX_RANK = 8
#: A longer sum is shared among several teams. Down columns a team is smaller, and so is its piece.
_PIECE_ALONG, _PIECE_ACROSS = 4096, 256
#: A transpose with a shorter side would leave most of a tile idle.
_WORTH_A_TILE = 8


def _struct(axes: list[tuple[int, int, int]]) -> bytes:
    """A `Walk` or a `Frame`, from three numbers for each axis, the fastest first."""
    if len(axes) > _MAX_RANK:
        raise UsageError(f"the kernels take at most {_MAX_RANK} axes that can't be merged; this needs {len(axes)}")
    table = np.zeros((3, _MAX_RANK), np.int64)
    table[:, : len(axes)] = np.transpose(axes)
    return np.int64(len(axes)).tobytes() + table.tobytes()


@functools.lru_cache(maxsize=1024)
def _merged(axes: tuple[tuple[int, int, int], ...]) -> bytes:
    """Axes that follow on in memory become one, which saves the kernel a division."""
    merged: list[tuple[int, int, int]] = []
    for size, a, b in reversed(axes):
        if merged and (a, b) == (merged[-1][0] * merged[-1][1], merged[-1][0] * merged[-1][2]):
            merged[-1] = (merged[-1][0] * size, *merged[-1][1:])
        elif size != 1:
            merged.append((size, a, b))
    return _struct(merged or [(1, 0, 0)])


def _walk(a: np.ndarray, b: np.ndarray, axes: Sequence[int]) -> bytes:
    return _merged(tuple((a.shape[i], a.strides[i] // a.itemsize, b.strides[i] // b.itemsize) for i in axes))


def _broadcast(a: np.ndarray, b: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    if b is None or a.shape == b.shape:
        return a, a if b is None else b
    shape = np.broadcast_shapes(a.shape, b.shape)
    return np.broadcast_to(a, shape), np.broadcast_to(b, shape)


def copy_into(to: np.ndarray, view: np.ndarray) -> None:
    Template("strided.cu", "copy").per_element(to, view, _walk(to, view, range(to.ndim)), to.size)


def copied(view: np.ndarray) -> np.ndarray:
    out = empty(view.shape, view.dtype)
    consecutive = [i for i, size in enumerate(view.shape) if size >= _WORTH_A_TILE and view.strides[i] == view.itemsize]
    if consecutive and consecutive[-1] < view.ndim - 1 and view.shape[-1] >= _WORTH_A_TILE:
        _copy_transposed(out, view, consecutive[-1])
    else:
        copy_into(out, view)
    return out


def contiguous(view: np.ndarray) -> np.ndarray:
    return view if view.flags.c_contiguous else copied(view)


def _copy_transposed(out: np.ndarray, view: np.ndarray, axis: int) -> None:
    rows, columns = view.shape[axis], view.shape[-1]
    matrices = _walk(out, view, [i for i in range(view.ndim - 1) if i != axis])
    strides = out.strides[axis] // out.itemsize, view.strides[-1] // view.itemsize
    tiles = view.size // (rows * columns) * blocks(rows, WARP) * blocks(columns, WARP)
    Template("strided.cu", "copy_transposed").launch(
        out, view, matrices, rows, columns, *strides, grid=tiles, block=(WARP, BLOCK // WARP)
    )


def combined(operation: str, a: np.ndarray, b: np.ndarray | None = None, factor: float = 1) -> np.ndarray:
    """factor · operation(a, b), with broadcasting. `operation` names a functor."""
    a, b = _broadcast(a, b)
    out = empty(a.shape, a.dtype)
    Template("strided.cu", "combine", operation).per_element(out, a, b, _walk(a, b, range(a.ndim)), factor, out.size)
    return out


def reduced(
    axes: Sequence[int],
    a: np.ndarray,
    b: np.ndarray | None = None,
    operation: str = "First",
    combine: str = "Sum",
    factor: float = 1,
) -> np.ndarray:
    """factor · the combination over `axes` of operation(a, b). Those axes stay, with a size of 1."""
    a, b = _broadcast(a, b)
    kept, terms = [i for i in range(a.ndim) if i not in axes], math.prod(a.shape[i] for i in axes)
    out = empty([1 if i in axes else size for i, size in enumerate(a.shape)], a.dtype)
    across = a.ndim - 1 in kept
    piece = min(terms, _PIECE_ACROSS if across else _PIECE_ALONG)
    pieces = blocks(terms, piece) if terms else 1
    partials = empty((pieces, out.size), accumulator(a.dtype)) if pieces > 1 else None
    arguments = (out, partials, a, b, _walk(a, b, kept), _walk(a, b, sorted(axes)), out.size, terms, factor)
    Template("strided.cu", "reduce", f"{combine}, {operation}").per_team(pieces * out.size, piece, across, *arguments)
    if partials is not None:
        Template("strided.cu", "finish", combine).per_team(out.size, pieces, across, out, partials, factor)
    return out


def reframed(x: np.ndarray, margins: Sequence[tuple[int, int]], fill: float) -> np.ndarray:
    """x with a margin before and after each of its last axes. A negative margin crops."""
    lead, framed = x.shape[: x.ndim - len(margins)], x.shape[x.ndim - len(margins) :]
    axes = [(size + before + after, size, before) for size, (before, after) in zip(framed, margins, strict=True)]
    out = empty((*lead, *(size for size, _, _ in axes)), x.dtype)
    frame = _struct([*reversed(axes), (math.prod(lead), math.prod(lead), 0)])
    Template("strided.cu", "reframe").per_element(out, x, frame, fill, out.size)
    return out
