"""Which node mixes samples? Two more batches travel through the graph beside the real one.

One has a sample more, and the other has half of its samples changed as well. After each node they are put right
again, so that every node is judged on clean inputs and only the one that mixes is blamed.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from notebook_harness.adapters.onnx.layer import OnnxNode, is_judged
from notebook_harness.core import values
from notebook_harness.core.result import Finding, Result, Status
from notebook_harness.judging.batch_axes import Axes, Batching, blended, find_axes, resized, take
from notebook_harness.judging.bounds import bound
from notebook_harness.judging.compare import EXACT
from notebook_harness.judging.messages import describe_exception, spoken
from notebook_harness.judging.point import Point
from notebook_harness.judging.results import ResultBuilder
from notebook_harness.judging.validation import Validation
from notebook_harness.numerics.floats import identical, is_float
from notebook_harness.validation.models.recorded import as_a_part, skipped


def refuses_a_larger_batch(size: int, error: BaseException) -> Result:
    finding = Finding(
        Status.FAILED, f"it runs on a batch of {size}, but not of {size + 1}", (describe_exception(error)[0],)
    )
    return Result("batch", Status.FAILED, str(finding), findings=(finding,))


class BatchTrace:
    def __init__(self, whole: Point, batching: Batching, real: Mapping[str, Any]) -> None:
        """`real` is filled as the graph runs. Values that don't depend on the inputs are taken from it."""
        self.size, self.real = batching.size, real
        self.rows, self.kept = resized(self.size, self.size + 1), np.arange(1, self.size + 1, 2)
        self.axes: dict[str, Axes | None] = {}
        self.larger: dict[str, Any] = {}
        self.changed: dict[str, Any] = {}
        #: Values that could not be computed for the larger batch.
        self._lost: set[str] = set()
        others = next((x for x in values.unlike(whole.spec, whole.inputs) if whole.finest.at(x)), whole.inputs)
        for name, key in zip(whole.spec.keywords, whole.inputs, strict=True):
            axes = self.axes[name] = batching.inputs.get(key, ())
            self.larger[name] = take(real[name], axes, self.size, self.rows)
            neighbours = take(others[key], axes, self.size, self.rows)
            self.changed[name] = blended(self.larger[name], neighbours, axes, self.size + 1, self.kept)

    def lose(self, outputs: list[str]) -> None:
        self._lost.update(outputs)

    def follow(self, node: OnnxNode, inputs: list[str], outputs: list[str], validation: Validation | None) -> Result:
        """With no `validation`, the values are only carried along."""
        if self._lost.intersection(inputs):
            self.lose(outputs)
            return skipped("batch", "an earlier node doesn't run on a larger batch")
        if not any(name in self.larger for name in inputs):
            return skipped("batch", "it doesn't depend on the inputs")
        for batch in (self.larger, self.changed):
            given = [batch.get(name, self.real[name]) for name in inputs]
            try:
                batch.update(zip(outputs, node.run(given), strict=True))
            except Exception as error:
                self.lose(outputs)
                return refuses_a_larger_batch(self.size, error)
        judged = [name for name in outputs if is_judged(self.real[name])]
        self.axes |= {n: find_axes(self.real[n], self.size, self.larger[n], self.size + 1, inner=True) for n in judged}
        if validation is None or any(self.axes[name] is None for name in judged):
            return skipped("batch", "its samples can't be told apart")
        if any(self.larger[name].shape != self.changed[name].shape for name in judged):
            return skipped("batch", "its output's shape depends on the samples' values")
        builder = ResultBuilder(validation, "batch")
        with builder.catching(point := (validation.points or [validation.point(validation.cases[0])])[0]):
            all(self._compare(builder, point, own, name) for own, name in zip(point.outputs, judged, strict=True))
        self._put_right(judged, mixed=bool(builder.findings))
        if not (builder.findings or any(self.axes[name] for name in judged)):
            return skipped("batch", "no output has a batch axis")
        return as_a_part(builder.conclude("samples are independent", zeros_count=True))

    def _compare(self, builder: ResultBuilder, point: Point, own: str, name: str) -> bool:
        axes, real = self.axes[name] or (), point.outputs[own]

        def of_rows(rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
            return lambda allowed: take(np.broadcast_to(allowed, real.shape), axes, self.size, rows)

        def held(got: np.ndarray, expected: np.ndarray, rows: np.ndarray, source: str, change: str) -> bool:
            limit = EXACT if identical(got, expected) else bound(point, own).times(2).mapped(of_rows(rows))
            return builder.compare(point, spoken(own), got, expected, limit, source, f"{{subject}} {change}")

        got, expected = (take(y[name], axes, self.size + 1, self.kept) for y in (self.changed, self.larger))
        change = (
            "changes when the other samples in the batch change"
            if axes
            else "pools the samples of the batch, and flows back into each"
        )
        is_untouched = axes and identical(got, expected)  # then the next comparison speaks for both
        if not (is_untouched or held(got, expected, self.rows[self.kept], "before the change it is", change)):
            return False
        rows, source = np.arange(self.size), f"in a batch of {self.size} it is"
        return not axes or held(
            take(self.larger[name], axes, self.size + 1, rows), real, rows, source, "changes when a sample is added"
        )

    def _put_right(self, names: list[str], mixed: bool) -> None:
        """What passed changes by its rounding only. Sizes and positions follow the batch, and stay."""
        for name in names:
            axes, real = self.axes[name] or (), self.real[name]
            if mixed or (axes and is_float(real.dtype)):
                self.larger[name] = take(real, axes, self.size, self.rows)
                self.changed[name] = blended(self.larger[name], self.changed[name], axes, self.size + 1, self.kept)
