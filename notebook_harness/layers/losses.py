"""Losses."""

from dataclasses import dataclass

import numpy as np

from notebook_harness.core.inputs import Input
from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.layers.base import FEW, BuiltIn, require, require_numbers, require_setting, require_within
from notebook_harness.layers.launching import Template
from notebook_harness.layers.softmax import launch_on_lines, log_softmax
from notebook_harness.layers.strided import combined, reduced


@dataclass
class _Loss(BuiltIn):
    reduction: str = "mean"

    def __post_init__(self) -> None:
        require_setting(self.reduction in ("mean", "sum", "none"), self, "reduction", '"mean", "sum" or "none"')

    def factor(self, terms: int) -> float:
        """The mean of nothing is NaN, as in torch."""
        return 1.0 if self.reduction != "mean" else 1 / terms if terms else np.nan

    def total(self, losses: np.ndarray, terms: int) -> np.ndarray:
        return np.asarray(losses if self.reduction == "none" else losses.sum() * self.factor(terms))


@dataclass
class MSELoss(_Loss, op="mse_loss"):
    """loss = mean of (prediction − target)², for two arrays of one shape.

    `reduction` is "mean", "sum", or "none" for each element's own.
    """

    def check(self, prediction: np.ndarray, target: np.ndarray) -> None:
        require(prediction.shape == target.shape, self, "a prediction and a target of one shape", prediction, target)

    def formula(self, prediction: np.ndarray, target: np.ndarray) -> np.ndarray:
        return self.total((prediction - target) ** 2, target.size)

    def formula_backward(self, grad: np.ndarray, prediction: np.ndarray, target: np.ndarray) -> tuple:
        d_prediction = 2 * self.factor(target.size) * grad * (prediction - target)
        return d_prediction, -d_prediction

    def launch(self, prediction: np.ndarray, target: np.ndarray) -> np.ndarray:
        if self.reduction == "none":
            return combined("SquaredDifference", prediction, target)
        axes = range(target.ndim)
        return reduced(axes, prediction, target, "SquaredDifference", factor=self.factor(target.size)).reshape(())

    def launch_backward(self, grad: np.ndarray, prediction: np.ndarray, target: np.ndarray) -> tuple:
        d_prediction, d_target = (empty(target.shape, target.dtype) for _ in range(2))
        upstream = (grad, self.reduction == "none", self.factor(target.size))
        Template("losses.cu", "mse_backward").per_element(
            d_prediction, d_target, *upstream, prediction, target, target.size
        )
        return d_prediction, d_target

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        variants = {
            "mean": Spec(cls(), [("batch", "n")] * 2, dims={**FEW, "n": [1, 19, 2100]}),
            "sum": Spec(cls("sum"), [("batch", 3, 5)] * 2, dims=FEW),
        }
        return Spec(cls("none"), [("batch", "n")] * 2, dims={"n": [1, 3, 19, 33, 257]}, variants=variants)


@dataclass
class CrossEntropyLoss(_Loss, op="cross_entropy_loss"):
    """loss = mean of −log softmax(logits)[label]

    logits is [batch, classes, ...] and labels is [batch, ...]. Labels equal to `ignore_index` have no loss, and
    don't count in the mean. `reduction` is "mean", "sum", or "none" for each label's own.
    """

    ignore_index: int = -100
    integer_operands = ("labels",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_numbers(self, "ignore_index", whole=True)

    def check(self, logits: np.ndarray, labels: np.ndarray) -> None:
        fits = logits.ndim > 1 and logits.shape[1] and labels.shape == (len(logits), *logits.shape[2:])
        require(fits, self, "logits [batch, classes, ...] and labels [batch, ...]", logits, labels)
        require_within(self, "labels", labels[labels != self.ignore_index], logits.shape[1])

    def _counted(self, labels: np.ndarray) -> tuple[np.ndarray, int]:
        """The labels as the kernels take them, with −1 for an ignored one; and how many others there are."""
        counts = labels != self.ignore_index
        return np.where(counts, labels.astype(np.int32), -1), int(counts.sum())

    def formula(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        labels, terms = self._counted(labels)
        chosen = np.take_along_axis(log_softmax(logits, 1), labels[:, None], 1)[:, 0]
        return self.total(np.where(labels < 0, 0, -chosen), terms)

    def formula_backward(self, grad: np.ndarray, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        labels, terms = self._counted(labels)
        is_label = np.moveaxis(labels[..., None] == np.arange(logits.shape[1]), -1, 1)
        return np.where(labels < 0, 0, grad * self.factor(terms))[:, None] * (np.exp(log_softmax(logits, 1)) - is_label)

    def launch(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        (labels, terms), losses = self._counted(labels), empty(labels.shape, logits.dtype)
        launch_on_lines("cross_entropy_forward", logits, 1, losses, logits, labels)
        return (
            losses if self.reduction == "none" else reduced([0], losses.ravel(), factor=self.factor(terms)).reshape(())
        )

    def launch_backward(self, grad: np.ndarray, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        (labels, terms), d_logits = self._counted(labels), empty(logits.shape, logits.dtype)
        upstream = (grad, self.reduction == "none", self.factor(terms))
        launch_on_lines("cross_entropy_backward", logits, 1, d_logits, *upstream, logits, labels)
        return d_logits

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        per_cell = [("batch", 9, 11), Input(("batch", 11), "int32", low=0, high=9)]
        variants = {
            "mean": Spec(cls(ignore_index=4), per_cell, dims=FEW),
            "sum": Spec(cls("sum"), [("batch", 7), Input(("batch",), "int64", low=0, high=7)], dims=FEW),
        }
        inputs = [("batch", "classes"), Input(("batch",), "int64", low=0, high="classes")]
        return Spec(cls("none"), inputs, variants=variants)
