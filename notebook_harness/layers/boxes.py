"""A single-shot detector's boxes: priors, decoding, and dropping the invalid ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from notebook_harness.core.inputs import Input, Sizes
from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.layers.base import FEW, BuiltIn, is_list, require, require_numbers, require_setting
from notebook_harness.layers.launching import Template, block_for
from notebook_harness.layers.sorting import launch_gather

#: Drawn boxes lie on a grid, so that overlaps are exact in every float type, and scores meet thresholds exactly.
_GRID = 32
_CLASSES = 2


def _draw_corners(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Boxes round two centres, so that many overlap."""
    centres = rng.choice([6, 26], (*shape, 1)) + rng.integers(-1, 2, (*shape, 2))
    halves = rng.integers(4, 9, (*shape, 2))
    return np.concatenate([centres - halves, centres + halves], -1) / _GRID


def detector_inputs() -> list[Input]:
    """cls_prob, loc_pred and anchor, in the sizes "batch", "classes" and "anchors"."""

    def probabilities(rng: np.random.Generator, sizes: Sizes) -> np.ndarray:
        shares = rng.dirichlet(np.full(sizes["classes"], 0.3), (sizes["batch"], sizes["anchors"]))
        return np.round(shares.mT * _GRID) / _GRID

    def predictions(rng: np.random.Generator, sizes: Sizes) -> np.ndarray:
        return rng.standard_normal((sizes["batch"], 4 * sizes["anchors"]))

    return [
        Input(("batch", "classes", "anchors"), make=probabilities, grad=False),
        Input(("batch", "coordinates"), make=predictions, grad=False),
        Input((1, "anchors", 4), make=lambda rng, sizes: _draw_corners(rng, 1, sizes["anchors"]), grad=False),
    ]


def detector_spec(layer: object, variants: dict[str, object]) -> Spec:
    """For a layer that takes `detector_inputs`, and other configurations of it."""

    def spec(subject: object, batch: list[int], classes: list[int], anchors: list[int], **more: Spec) -> Spec:
        sizes = {"batch": batch, "classes": classes, "anchors": anchors, "coordinates": [4 * n for n in anchors]}
        return Spec(
            subject, detector_inputs(), dims=sizes, where=lambda s: s["coordinates"] == 4 * s["anchors"], variants=more
        )

    others = {name: spec(other, [1, 4], [3], [21]) for name, other in variants.items()}
    return spec(layer, [1, 2, 3, 4, 33], [1, 2, 4, 33], [1, 13, 32, 33, 300], **others)


def detections(columns: int = 6, id_index: int = 0, score_index: int = 1, coord_start: int = 2) -> Input:
    """Rows in the sizes "batch" and "boxes", with tied and non-positive scores, negative ids and swapped corners."""

    def rows(rng: np.random.Generator, sizes: Sizes) -> np.ndarray:
        shape = (sizes["batch"], sizes["boxes"])
        data, corners = rng.standard_normal((*shape, columns)), _draw_corners(rng, *shape)
        data[..., coord_start : coord_start + 4] = np.where(
            rng.random((*shape, 1)) < 0.2, np.roll(corners, 2, -1), corners
        )
        data[..., score_index] = rng.integers(-4, _GRID + 1, shape) / _GRID
        if id_index >= 0:
            data[..., id_index] = np.where(rng.random(shape) < 0.1, -1, rng.integers(0, _CLASSES, shape))
        return data

    return Input(("batch", "boxes", columns), make=rows, grad=False)


def front_packed(keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `keep`: how many are true, and their positions followed by −1."""
    count, order = keep.sum(1, dtype=np.int32), np.argsort(~keep, axis=1, kind="stable")
    return count, np.where(np.arange(keep.shape[1]) < count[:, None], order, -1).astype(np.int32)


def picked(data: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """data[b, positions[b, i]], with a row of −1 for a negative position."""
    out = data[np.arange(len(data))[:, None], positions]
    out[positions < 0] = -1
    return out


def per_sample(kernel: str, batch: int, rows: int, first: np.ndarray, *arguments: object) -> None:
    Template("boxes.cu", kernel).launch(first, *arguments, grid=batch, block=block_for(rows))


def _are_finite(values: Any, count: int = 0) -> bool:
    """A list of `count` numbers, or by default of at least one."""
    return bool(is_list(values) and len(values) == (count or len(values)) > 0 and np.isfinite(values).all())


@dataclass
class MultiboxPrior(BuiltIn, op="multibox_prior"):
    """out[0, (i·W + j)·B + k] = (cx − w, cy − h, cx + w, cy + h), with w = s·(H/W)·√r / 2 and h = s / (2·√r)

    Of data, [N, C, H, W], only the shape matters. Cell (i, j) has cy = (i + offset_y)·step_y, and likewise cx; a
    step ≤ 0 means 1/H or 1/W. Its B boxes are each size s with r = 1, then sizes[0] with each ratio r but the
    first, which is never read. Pairs are (y, x). out is float32, unless data is float64.
    """

    sizes: Sequence[float] = (1.0,)
    ratios: Sequence[float] = (1.0,)
    steps: Sequence[float] = (-1.0, -1.0)
    offsets: Sequence[float] = (0.5, 0.5)
    clip: bool = False
    takes_integers = True

    def __post_init__(self) -> None:
        for name in ("sizes", "ratios"):
            given = getattr(self, name)
            require_setting(_are_finite(given) and min(given) > 0, self, name, "a list of positive numbers")
        for name in ("steps", "offsets"):
            require_setting(_are_finite(getattr(self, name), 2), self, name, "two numbers, (y, x)")

    def check(self, data: np.ndarray) -> None:
        require(data.ndim == 4 and all(data.shape[2:]), self, "data [N, C, H, W], with H and W at least 1", data)

    def _dtype(self, data: np.ndarray) -> np.dtype:
        return np.dtype(np.float64 if data.dtype == np.float64 else np.float32)

    def _steps(self, data: np.ndarray) -> list[float]:
        return [step if step > 0 else 1 / size for step, size in zip(self.steps, data.shape[2:], strict=True)]

    def _extents(self, data: np.ndarray) -> np.ndarray:
        size = np.array([*self.sizes, *[self.sizes[0]] * (len(self.ratios) - 1)])
        stretch = np.sqrt([*[1] * len(self.sizes), *self.ratios[1:]])
        w, h = size * data.shape[2] / data.shape[3] * stretch / 2, size / stretch / 2
        return np.stack([-w, -h, w, h], 1)

    def formula(self, data: np.ndarray) -> np.ndarray:
        y, x = (np.indices(data.shape[2:]).reshape(2, -1).T + self.offsets).T * np.c_[self._steps(data)]
        out = (np.stack([x, y, x, y], 1)[:, None] + self._extents(data)).reshape(1, -1, 4)
        return (out.clip(0, 1) if self.clip else out).astype(self._dtype(data))

    def launch(self, data: np.ndarray) -> np.ndarray:
        extents, (height, width) = self._extents(data).astype(self._dtype(data)), data.shape[2:]
        out = empty((1, height * width * len(extents), 4), extents.dtype)
        Template("boxes.cu", "multibox_prior").per_element(
            out, extents, len(extents), width, *self._steps(data), *self.offsets, self.clip, out.size
        )
        return out

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        placed = cls((0.3,), (9.0, 2.0), (0.25, 0.125), (0.0, 0.75), clip=True)
        variants = {"placed": Spec(placed, [(2, 1, 5, 7)], batched=False)}
        sizes = {"h": [1, 3, 19, 33], "w": [1, 5, 13, 257]}
        return Spec(
            cls((0.75, 0.25), (1.0, 2.0, 0.5)), [(1, 1, "h", "w")], dims=sizes, batched=False, variants=variants
        )


@dataclass
class MultiboxTransformLoc(BuiltIn, op="multibox_transform_loc"):
    """out holds (class − 1, score, cx − w, cy − h, cx + w, cy + h) for each anchor whose score ≥ threshold.

    cls_prob is [batch, classes, A], loc_pred is [batch, 4·A] and anchor is [1, A, 4]. An anchor's score is its
    largest probability outside class 0, the background. With its centre ax, width aw and prediction (px, py, pw, ph),
    cx = ax + px·vx·aw and w = aw·exp(pw·vw) / 2, and likewise for y; `variances` is (vx, vy, vw, vh).
    Gives out, [batch, A, 6] with the kept anchors first and then rows of −1, and valid_count, [batch].
    """

    clip: bool = True
    threshold: float = 0.01
    variances: Sequence[float] = (0.1, 0.1, 0.2, 0.2)

    def __post_init__(self) -> None:
        require_numbers(self, "threshold")
        require_setting(_are_finite(self.variances, 4), self, "variances", "four numbers, (vx, vy, vw, vh)")

    def check(self, cls_prob: np.ndarray, loc_pred: np.ndarray, anchor: np.ndarray) -> None:
        batch, classes, anchors = cls_prob.shape if cls_prob.ndim == 3 else (0, 0, 0)
        fits = classes and loc_pred.shape == (batch, 4 * anchors) and anchor.shape == (1, anchors, 4)
        rule = "cls_prob [batch, classes, A], loc_pred [batch, 4·A] and anchor [1, A, 4]"
        require(fits, self, rule, cls_prob, loc_pred, anchor)

    def output_names(self) -> tuple[str, ...]:
        return ("out", "valid_count")

    def formula(self, cls_prob: np.ndarray, loc_pred: np.ndarray, anchor: np.ndarray) -> tuple:
        candidates = cls_prob[:, 1:] if cls_prob.shape[1] > 1 else np.full_like(cls_prob, -np.inf)
        score, (low, high) = candidates.max(1), np.split(anchor, 2, -1)
        shift, growth = np.split(loc_pred.reshape(*score.shape, 4) * self.variances, 2, -1)
        centre, half = (low + high) / 2 + shift * (high - low), (high - low) * np.exp(growth) / 2
        corners = np.concatenate([centre - half, centre + half], -1)
        rows = np.dstack([candidates.argmax(1), score, corners.clip(0, 1) if self.clip else corners])
        valid_count, positions = front_packed(score >= score.dtype.type(self.threshold))
        return picked(rows, positions).astype(cls_prob.dtype), valid_count

    def launch(self, cls_prob: np.ndarray, loc_pred: np.ndarray, anchor: np.ndarray) -> tuple:
        batch, classes, anchors = cls_prob.shape
        out, valid_count = empty((batch, anchors, 6), cls_prob.dtype), empty(batch, np.int32)
        settings = (cls_prob.dtype.type(self.threshold), np.array(self.variances, np.float64), self.clip)
        arguments = (out, valid_count, cls_prob, loc_pred, anchor, classes, anchors, *settings)
        per_sample("multibox_transform_loc", batch, anchors, *arguments)
        return out, valid_count

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        # Only a score of 0 meets its threshold without sitting on a jump, which the checks leave out.
        return detector_spec(cls(), {"unclipped": cls(False, 0.3, (0.1, 0.2, 0.3, 0.4)), "all": cls(threshold=0)})


@dataclass
class GetValidCounts(BuiltIn, op="get_valid_counts"):
    """(valid_count, out, indices): the rows with score > score_threshold and id ≥ 0, moved to the top in order.

    data and out are [batch, A, E]. indices, [batch, A], holds the rows' original positions. All the rest is −1.
    A negative id_index means that there are no ids. A NaN score is invalid.
    """

    score_threshold: float = 0.0
    id_index: int = 0
    score_index: int = 1

    def __post_init__(self) -> None:
        require_numbers(self, "score_threshold")
        require_numbers(self, "id_index", whole=True)
        require_numbers(self, "score_index", low=0, whole=True)

    def check(self, data: np.ndarray) -> None:
        last = max(self.id_index, self.score_index)
        require(data.ndim == 3 and last < data.shape[2], self, f"data [batch, A, E] that has a column {last}", data)

    def output_names(self) -> tuple[str, ...]:
        return ("valid_count", "out", "indices")

    def formula(self, data: np.ndarray) -> tuple:
        valid = data[..., self.score_index] > data.dtype.type(self.score_threshold)
        valid_count, indices = front_packed(valid if self.id_index < 0 else valid & (data[..., self.id_index] >= 0))
        return valid_count, picked(data, indices), indices

    def launch(self, data: np.ndarray) -> tuple:
        valid_count, indices = empty(len(data), np.int32), empty(data.shape[:2], np.int32)
        columns = np.array([*data.shape[1:], self.id_index, self.score_index, 0], np.int32)
        threshold = data.dtype.type(self.score_threshold)
        per_sample("find_valid", len(data), data.shape[1], data, valid_count, indices, columns, threshold)
        return valid_count, launch_gather(data, indices), indices

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        no_ids = Spec(cls(0.4, -1, 4), [detections(5, -1, 4, 0)], dims={**FEW, "boxes": [21]})
        sizes = {"boxes": [1, 3, 19, 32, 33, 257, 600]}
        return Spec(cls(), [detections()], dims=sizes, variants={"no-ids": no_ids})
