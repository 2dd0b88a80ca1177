"""Networks of built-in layers. `replaced` swaps a node for one of yours, and a failure then names it."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from notebook_harness.core.graph import Graph
from notebook_harness.core.spec import Spec
from notebook_harness.layers.activations import ReLU, SiLU
from notebook_harness.layers.arithmetic import Add, Bias, Multiply
from notebook_harness.layers.attention import CausalAttention, RotaryEmbedding
from notebook_harness.layers.base import CATALOGUE, random_weight, require
from notebook_harness.layers.boxes import GetValidCounts, MultiboxTransformLoc, detections, detector_spec
from notebook_harness.layers.convolution import Conv2d
from notebook_harness.layers.matmul import Dense
from notebook_harness.layers.normalization import RMSNorm
from notebook_harness.layers.shapes import Reshape, Transpose
from notebook_harness.layers.suppression import NonMaxSuppression


class Network(Graph):
    """`class ResidualBlock(Network, op="residual_block")` enters the catalogue."""

    op: ClassVar[str]

    def __init_subclass__(cls, op: str) -> None:
        cls.op, CATALOGUE[op] = op, cls  # type: ignore[assignment]

    @classmethod
    def sweep(cls) -> Spec:
        """A spec that covers the network's sizes and attributes."""
        raise NotImplementedError

    @classmethod
    def spec(cls) -> Spec:
        return replace(cls.sweep(), name=cls.op, bitwise=True)

    def output_names(self) -> tuple[str, ...]:
        return ("out",)


def _are_counts(*values: object) -> bool:
    return all(isinstance(value, int | np.integer) and value > 0 for value in values)


class ResidualBlock(Network, op="residual_block"):
    """out = relu(x + conv(relu(conv(x) + bias)) + bias), with 3 × 3 filters and a padding of 1.

    x and out are [batch, channels, height, width]. This is ResNet's basic block with its batch norms
    folded into the filters and biases. The weights are drawn from `seed`; `with_arrays` puts yours in.
    """

    def __init__(self, channels: int = 3, seed: int = 0) -> None:
        require(_are_counts(channels), self, f"at least 1 channel; got {channels!r}")
        rng = np.random.default_rng(seed)
        nodes = {
            "conv1": (Conv2d(random_weight(rng, channels, channels, 3, 3), padding=(1, 1)), "x"),
            "bias1": (Bias(random_weight(rng, channels), axis=1), "conv1"),
            "relu1": (ReLU(), "bias1"),
            "conv2": (Conv2d(random_weight(rng, channels, channels, 3, 3), padding=(1, 1)), "relu1"),
            "bias2": (Bias(random_weight(rng, channels), axis=1), "conv2"),
            "skip": (Add(), "x", "bias2"),
            "out": (ReLU(), "skip"),
        }
        super().__init__(["x"], nodes)

    @classmethod
    def sweep(cls) -> Spec:
        dims = {"batch": [1, 2, 4], "height": [1, 4], "width": [1, 5, 17]}
        return Spec(cls(), [("batch", 3, "height", "width")], dims=dims)


class _SplitHeads(Graph):
    """[batch, positions, heads · depth] to [batch, heads, positions, depth]."""

    def __init__(self, heads: int, depth: int) -> None:
        nodes = {"split": (Reshape((0, 0, heads, depth)), "x"), "swap": (Transpose((0, 2, 1, 3)), "split")}
        super().__init__(["x"], nodes)

    def title(self) -> str:
        return "SplitHeads"


class _MergeHeads(Graph):
    """[batch, heads, positions, depth] to [batch, positions, heads · depth]."""

    def __init__(self, width: int) -> None:
        super().__init__(["x"], {"swap": (Transpose((0, 2, 1, 3)), "x"), "merge": (Reshape((0, 0, width)), "swap")})

    def title(self) -> str:
        return "MergeHeads"


class TransformerBlock(Network, op="transformer_block"):
    """h = x + project(attention(rotate(query(n)), rotate(key(n)), value(n))), where n = rms_norm(x)
    out = h + down(silu(gate(m)) · up(m)), where m = rms_norm(h)

    x and out are [batch, positions, width]. This is a pre-norm decoder block with causal attention, rotary
    positions and no biases. The weights are drawn from `seed`; `with_arrays` puts yours in.
    """

    def __init__(self, width: int = 8, heads: int = 2, hidden: int = 12, seed: int = 0) -> None:
        fits = _are_counts(width, heads, hidden) and width % (2 * heads) == 0
        require(fits, self, f"positive sizes, and an even width per head; got {width=}, {heads=}, {hidden=}")
        rng, split = np.random.default_rng(seed), _SplitHeads(heads, width // heads)

        def dense(units: int = width, depth: int = width) -> Dense:
            return Dense(random_weight(rng, units, depth))

        def norm() -> RMSNorm:
            return RMSNorm(rng.uniform(0.5, 1.5, width).astype(np.float32))

        nodes = {
            "norm1": (norm(), "x"),
            **{name: (dense(), "norm1") for name in ("query", "key", "value")},
            **{f"{name}_heads": (split, name) for name in ("query", "key", "value")},
            **{f"{name}_rotary": (RotaryEmbedding(), f"{name}_heads") for name in ("query", "key")},
            "attention": (CausalAttention(), "query_rotary", "key_rotary", "value_heads"),
            "merged": (_MergeHeads(width), "attention"),
            "project": (dense(), "merged"),
            "skip": (Add(), "x", "project"),
            "norm2": (norm(), "skip"),
            "gate": (dense(hidden), "norm2"),
            "up": (dense(hidden), "norm2"),
            "silu": (SiLU(), "gate"),
            "gated": (Multiply(), "silu", "up"),
            "down": (dense(width, hidden), "gated"),
            "out": (Add(), "skip", "down"),
        }
        super().__init__(["x"], nodes)

    @classmethod
    def sweep(cls) -> Spec:
        dims = {"batch": [1, 2], "positions": [3]}
        return Spec(cls(), [("batch", "positions", 8)], dims=dims)


class MultiboxDetection(Network, op="multibox_detection"):
    """An SSD detector's last stage: multibox_transform_loc, then non_max_suppression.

    cls_prob is [batch, classes, anchors], loc_pred is [batch, 4 · anchors] and anchor is [1, anchors, 4]. out is
    [batch, anchors, 6]: rows of (class, score, x1, y1, x2, y2) by falling score, and rows of −1.
    """

    def __init__(
        self,
        clip: bool = True,
        threshold: float = 0.01,
        nms_threshold: float = 0.5,
        force_suppress: bool = False,
        variances: tuple[float, float, float, float] = (0.1, 0.1, 0.2, 0.2),
        nms_topk: int = -1,
    ) -> None:
        decode = MultiboxTransformLoc(clip=clip, threshold=threshold, variances=variances)
        suppress = NonMaxSuppression(
            iou_threshold=nms_threshold, force_suppress=force_suppress, top_k=nms_topk, return_indices=False
        )
        inputs = ["cls_prob", "loc_pred", "anchor"]
        super().__init__(inputs, {"decode": (decode, *inputs), "suppress": (suppress, "decode", "decode:1")})

    @classmethod
    def sweep(cls) -> Spec:
        strict = cls(clip=False, threshold=0.3, nms_threshold=0.2, force_suppress=True, nms_topk=6)
        return detector_spec(cls(), {"strict": strict})


class GetValidCountsNMS(Network, op="get_valid_counts_nms"):
    """get_valid_counts, then non_max_suppression, which takes all attributes but `score_threshold`.

    data is [batch, boxes, columns]. With `return_indices`, the default, the outputs are box_indices
    [batch, boxes] and count [batch, 1]. Without it, out has data's shape.
    """

    def __init__(
        self, score_threshold: float = 0.0, id_index: int = 0, score_index: int = 1, **attributes: Any
    ) -> None:
        valid = GetValidCounts(score_threshold=score_threshold, id_index=id_index, score_index=score_index)
        suppress = NonMaxSuppression(id_index=id_index, score_index=score_index, **attributes)
        self._names = ("box_indices", "count") if suppress.return_indices else ("out",)
        nodes = {"valid": (valid, "data"), "suppress": (suppress, "valid:1", "valid", "valid:2")}
        super().__init__(["data"], nodes, ["suppress", "suppress:1"] if suppress.return_indices else "suppress")

    def output_names(self) -> tuple[str, ...]:
        return self._names

    @classmethod
    def sweep(cls) -> Spec:
        dims = {"batch": [1, 2, 4], "boxes": [1, 9, 40]}
        rows = cls(0.3, iou_threshold=0.2, force_suppress=True, return_indices=False, invalid_to_bottom=True)
        variants = {"rows": Spec(rows, [detections()], dims=dims)}
        return Spec(cls(), [detections()], dims=dims, variants=variants)
