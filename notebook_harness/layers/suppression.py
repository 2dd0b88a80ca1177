"""Non-maximum suppression."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from notebook_harness.core.inputs import Input, Sizes
from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.layers.base import BuiltIn, require, require_numbers, require_within
from notebook_harness.layers.boxes import detections, front_packed, per_sample, picked
from notebook_harness.layers.launching import Template, accumulator
from notebook_harness.layers.sorting import launch_gather, launch_order, stable_order


def _overlaps(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The intersection over union of the first box with each of the others."""
    areas = (high - low).prod(1)
    common = np.maximum(np.minimum(high[0], high[1:]) - np.maximum(low[0], low[1:]), 0).prod(1)
    union = areas[0] + areas[1:] - common
    return np.divide(common, union, out=np.zeros_like(common), where=union > 0)


@dataclass
class NonMaxSuppression(BuiltIn, op="non_max_suppression"):
    """Going down the boxes by score, drops each whose IoU with an earlier survivor of its class is ≥ iou_threshold.

    data is [batch, A, E]. Its first valid_count rows take part, cut to the best `top_k`, until `max_output_size`
    have survived. A row with score ≤ 0 stays, uncounted. Neither it nor a row with id < 0 suppresses another.
    With `force_suppress` or a negative id_index, classes don't matter.
    iou_threshold ≤ 0 passes the valid rows on, unsorted.

    Gives (box_indices, count): `indices` of the survivors, then −1, and their number, [batch, 1]. With
    `return_indices=False` it gives the sorted rows, with −1 for the dropped; `invalid_to_bottom` moves those last.
    """

    max_output_size: int = -1
    iou_threshold: float = 0.5
    force_suppress: bool = False
    top_k: int = -1
    coord_start: int = 2
    score_index: int = 1
    id_index: int = 0
    return_indices: bool = True
    invalid_to_bottom: bool = False
    integer_operands = ("valid_count", "indices")

    def __post_init__(self) -> None:
        require_numbers(self, "iou_threshold")
        require_numbers(self, "max_output_size", "top_k", "id_index", whole=True)
        require_numbers(self, "coord_start", "score_index", low=0, whole=True)

    def check(self, data: np.ndarray, valid_count: np.ndarray, indices: np.ndarray | None) -> None:
        last = max(self.id_index, self.score_index, self.coord_start + 3)
        require(data.ndim == 3 and last < data.shape[2], self, f"data [batch, A, E] that has a column {last}", data)
        fits = valid_count.shape == data.shape[:1] and (indices is None or indices.shape == data.shape[:2])
        require(
            fits, self, "data [batch, A, E], valid_count [batch] and indices [batch, A]", data, valid_count, indices
        )
        require_within(self, "valid_count", valid_count, data.shape[1] + 1)

    def output_names(self) -> tuple[str, ...]:
        return ("box_indices", "count") if self.return_indices else ("out",)

    @property
    def _any_class(self) -> bool:
        return bool(self.force_suppress or self.id_index < 0)

    def _survivors(self, valid: np.ndarray) -> np.ndarray:
        """For one sample: the input row at each sorted place, or −1 where it was suppressed."""
        if self.iou_threshold <= 0:
            return np.arange(len(valid))
        order = stable_order(valid[:, self.score_index], False)[: self.top_k if self.top_k > 0 else None]
        rows, counted = valid[order].astype(accumulator(valid.dtype)), 0
        corners = rows[:, self.coord_start : self.coord_start + 4].reshape(-1, 2, 2)
        low, high, competes = corners.min(1), corners.max(1), ~(rows[:, self.score_index] <= 0)
        ids = np.zeros(len(rows)) if self.id_index < 0 else rows[:, self.id_index]
        for place in range(len(order)):
            if counted == self.max_output_size:
                return order[:place]
            if order[place] >= 0 and competes[place]:
                counted += 1
                rivals = (competes & (self._any_class | (ids == ids[place])) & ~(ids[place] < 0))[place + 1 :]
                order[place + 1 :][rivals & (_overlaps(low[place:], high[place:]) >= self.iou_threshold)] = -1
        return order

    def formula(self, data: np.ndarray, valid_count: np.ndarray, indices: np.ndarray | None = None) -> Any:
        survivors = np.full(data.shape[:2], -1, np.int32)
        for places, rows, count in zip(survivors, data, valid_count, strict=True):
            found = self._survivors(rows[:count])
            places[: len(found)] = found
        if self.return_indices:
            count, places = front_packed(survivors >= 0)
            packed = picked(survivors, places)
            return packed if indices is None else picked(indices.astype(np.int32), packed), count[:, None]
        out = picked(data, survivors)
        return picked(out, front_packed(out[..., 0] >= 0)[1]) if self.invalid_to_bottom else out

    def _launch_survivors(self, data: np.ndarray, valid_count: np.ndarray, columns: np.ndarray) -> np.ndarray:
        (batch, rows, _), order = data.shape, None
        if self.iou_threshold > 0:
            scores = empty((batch, rows), data.dtype)
            Template("boxes.cu", "valid_scores").per_element(scores, data, valid_count, columns, scores.size)
            order = launch_order(scores, False)
        top_k = min(self.top_k, rows) if self.top_k > 0 and order is not None else rows
        settings = (top_k, min(self.max_output_size, rows), self.iou_threshold, self._any_class)
        survivors = empty((batch, rows), np.int32)
        per_sample("suppress", batch, rows, data, survivors, order, valid_count, columns, *settings)
        return survivors

    def launch(self, data: np.ndarray, valid_count: np.ndarray, indices: np.ndarray | None) -> Any:
        columns = np.array([*data.shape[1:], self.id_index, self.score_index, self.coord_start], np.int32)
        survivors = self._launch_survivors(data, valid_count.astype(np.int32), columns)
        if not (self.return_indices or self.invalid_to_bottom):
            return launch_gather(data, survivors)
        packed, count = empty(survivors.shape, np.int32), empty((len(data), 1), np.int32)
        names = indices.astype(np.int32) if self.return_indices and indices is not None else None
        arguments = (data, packed, count, survivors, names, columns, not self.return_indices)
        per_sample("pack_survivors", len(data), data.shape[1], *arguments)
        return (packed, count) if self.return_indices else launch_gather(data, packed)

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        def counts(rng: np.random.Generator, sizes: Sizes) -> np.ndarray:
            return np.minimum(rng.integers(0, 2 * sizes["boxes"] + 1, sizes["batch"]), sizes["boxes"])

        others = [Input(("batch",), "int32", make=counts), Input(("batch", "boxes"), "int32", low=0, high=1000)]
        no_ids = cls(4, 0.3, coord_start=1, score_index=0, id_index=-1)
        layers = {
            "rows": (cls(6, top_k=15, return_indices=False), detections(7)),
            "forced": (cls(force_suppress=True, return_indices=False, invalid_to_bottom=True), detections()),
            "no-ids": (no_ids, detections(5, -1, 0, 1)),
            "off": (cls(2, 0.0, top_k=3), detections()),
        }
        few = {"batch": [1, 3], "boxes": [21]}
        variants = {name: Spec(layer, [rows, *others], dims=few) for name, (layer, rows) in layers.items()}
        sizes = {"batch": [1, 2, 3, 4, 9], "boxes": [1, 3, 19, 33, 300]}
        return Spec(cls(), [detections(), *others], dims=sizes, variants=variants)
