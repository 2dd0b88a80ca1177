"""Which node mixes samples? Two more batches travel through the graph beside the real one.

One has a sample more, and the other has half of its samples changed as well. After each node they are put right
again, so that every node is judged on clean inputs and only the one that mixes is blamed.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from notebook_harness.adapters.batching import Axes, Batching, blended, find_axes, one_more, take
from notebook_harness.adapters.onnx import OnnxNode, is_judged
from notebook_harness.checks.evidence import describe_exception
from notebook_harness.numerics.floats import is_float
from notebook_harness.validation.models.spot import MismatchError, NotApplicableError, Spot, spoken


class BatchTrace:
    def __init__(self, whole: Spot, batching: Batching, names: list[str], real: Mapping[str, Any]) -> None:
        """`real` is filled as the graph runs. Values that don't depend on the inputs are taken from it."""
        self.size, self.real = batching.size, real
        self.rows, self.kept = one_more(self.size), np.arange(1, self.size + 1, 2)
        self.axes: dict[str, Axes | None] = dict(zip(names, batching.inputs, strict=True))
        self.larger: dict[str, Any] = {}
        self.changed: dict[str, Any] = {}
        #: Values that could not be computed for the larger batch.
        self._lost: set[str] = set()
        for name, axes, other in zip(names, batching.inputs, whole.other[0].values(), strict=True):
            self.larger[name] = take(real[name], axes, self.size, self.rows)
            others = take(other, axes, self.size, self.rows)
            self.changed[name] = blended(self.larger[name], others, axes, self.size + 1, self.kept)

    def lose(self, outputs: list[str]) -> None:
        self._lost.update(outputs)

    def follow(self, node: OnnxNode, inputs: list[str], outputs: list[str], spot: Spot | None) -> str:
        """Gives the message of a pass, or raises. With no `spot`, the values are only carried along."""
        if self._lost.intersection(inputs):
            self.lose(outputs)
            raise NotApplicableError("an earlier node doesn't run on a larger batch")
        if not any(name in self.larger for name in inputs):
            raise NotApplicableError("it doesn't depend on the inputs")
        try:
            for values in (self.larger, self.changed):
                values.update(zip(outputs, node.run([values.get(n, self.real[n]) for n in inputs]), strict=True))
        except Exception as error:
            self.lose(outputs)
            cause = describe_exception(error)[0]
            raise MismatchError(f"it runs on a batch of {self.size}, but not of {self.size + 1}", cause) from None
        judged = [name for name in outputs if is_judged(self.real[name])]
        self.axes |= {name: find_axes(self.real[name], self.larger[name], self.size) for name in judged}
        if spot is None or any(self.axes[name] is None for name in judged):
            raise NotApplicableError("its samples can't be told apart")
        raw = {name: (self.larger[name], self.changed[name]) for name in judged}
        try:
            for own, name in zip(spot.outputs, judged, strict=True):
                self._compare(spot, own, self.axes[name] or (), *raw[name])
        except MismatchError:
            self._put_right(judged, mixed=True)
            raise
        self._put_right(judged, mixed=False)
        if not any(self.axes[name] for name in judged):
            raise NotApplicableError("no output has a batch axis")
        return "samples are independent"

    def _compare(self, spot: Spot, name: str, axes: Axes, larger: np.ndarray, changed: np.ndarray) -> None:
        if changed.shape != larger.shape:
            raise NotApplicableError("its output's shape depends on the samples' values")

        def slack(rows: np.ndarray) -> np.ndarray:
            return take(np.broadcast_to(spot.slack[name], spot.outputs[name].shape), axes, self.size, rows)

        got, expected = (take(y, axes, self.size + 1, self.kept) for y in (changed, larger))
        headline = "{subject} changes when the other samples in the batch change"
        headline = headline if axes else "{subject} pools the samples of the batch, and flows back into each"
        kept_slack = functools.partial(slack, self.rows[self.kept])
        spot.compare(spoken(name), got, expected, kept_slack, "before the change it is", headline, sides=2)
        if axes:
            rows, source = np.arange(self.size), f"in a batch of {self.size} it is"
            got, headline = take(larger, axes, self.size + 1, rows), "{subject} changes when a sample is added"
            spot.compare(spoken(name), got, spot.outputs[name], functools.partial(slack, rows), source, headline, 2)

    def _put_right(self, names: list[str], mixed: bool) -> None:
        """What passed changes by its rounding only. Sizes and positions follow the batch, and stay."""
        for name in names:
            axes, real = self.axes[name] or (), self.real[name]
            if mixed or (axes and is_float(real.dtype)):
                self.larger[name] = take(real, axes, self.size, self.rows)
                self.changed[name] = blended(self.larger[name], self.changed[name], axes, self.size + 1, self.kept)
