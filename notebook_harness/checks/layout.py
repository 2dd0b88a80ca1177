"""The `layout` check."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from notebook_harness.core.result import Result, Table
from notebook_harness.core.runner import ContractError, attempt, raised_by_layer, snapshot, upstream_for
from notebook_harness.cuda.faults import KernelError
from notebook_harness.errors import IncompleteError
from notebook_harness.judging import domain, excuses
from notebook_harness.judging.backward import Backward, backward_at
from notebook_harness.judging.bounds import bound
from notebook_harness.judging.messages import counted, describe_exception, spoken
from notebook_harness.judging.point import Point, same_shapes
from notebook_harness.judging.results import ResultBuilder
from notebook_harness.judging.validation import Validation
from notebook_harness.numerics.floats import all_finite, identical, scale_of, wide
from notebook_harness.numerics.views import Layout, View, layouts

#: Kernels keep their vector loads for sizes that this divides.
_VECTOR = 8


def check_layout(validation: Validation) -> Result:
    """Strided, transposed, broadcast and offset views of inputs and upstream gradients give the same answer as
    dense arrays, or are refused."""
    builder, refused, accepted = ResultBuilder(validation, "layout"), {}, 0
    compared: set[tuple[str, str]] = set()
    for point, thorough in _chosen(builder):
        tries: list[_Try] = []
        with builder.catching(point):
            tries = list(_tries(point, thorough and point.effort.measures_first))
        for one in tries:
            with builder.catching(point):
                if why := _refusal(one, builder, compared):
                    refused[str(one)] = why
                accepted += not why
        validation.release(point)
    if refused:
        builder.tables.append(Table("Views that were refused", ("view", "error"), tuple(refused.items())))
    if refused and not accepted:
        builder.unverified.append("layout: the layer refused every view")
        return builder.skip(f"every view was refused: {next(iter(refused.values()))}")
    if builder.comparisons and all(comparison.is_blind for comparison in builder.comparisons):
        builder.unverified.append("layout: the plainest cases are too ill-conditioned to tell views apart")
        return builder.skip("the tolerance would accept any answer on the cases that views are tried on")
    refusals = f", and {counted(len(refused), 'kind')} of view refused" if refused else ""
    return builder.conclude(f"the same answers for {counted(accepted, 'view')}{refusals}", zeros_count=True)


def _chosen(builder: ResultBuilder) -> Iterator[tuple[Point, bool]]:
    """Each configuration's plainest case, and one in which a vectorised path would run. Only the first
    configuration gets every layout."""
    groups: dict[tuple[str, str], list[Point]] = {}
    for point in builder.each_point():
        groups.setdefault((point.case.variant, point.case.dtype), []).append(point)
    for number, ((variant, _), points) in enumerate(groups.items()):
        normal = [point for point in points if point.case.values == "normal"] or points
        yield normal[0], not variant
        first = next(iter(normal[0].inputs))
        even = [s for s in normal if s.size > 1 and all(n % _VECTOR == 0 for n in s.inputs[first].shape[-1:])]
        yield from [(point, not number) for point in even[:1] if point is not normal[0] and not variant]


@dataclass(frozen=True)
class _Try:
    """One array as a view, and the others dense. An output's name stands for its upstream gradient."""

    #: The same call on dense arrays.
    dense: Backward
    name: str
    layout: Layout
    #: The case's own call, which differs from `dense` for a broadcast.
    ordinary: Backward

    @property
    def is_input(self) -> bool:
        return self.name in self.dense.point.inputs

    def __str__(self) -> str:
        upstream = "the upstream gradient" + ("" if self.name == "output" else f" of {self.name}")
        return f"{self.name if self.is_input else upstream} is {self.layout.words}"


def _tries(point: Point, every_layout: bool) -> Iterator[_Try]:
    backward = backward_at(point)  # a crash on dense arrays is no refusal
    for name, array in {**point.inputs, **(backward.upstream if backward.gradients else {})}.items():
        is_input = name in point.inputs
        written = (name if is_input else "grad") in point.spec.spoiled
        for layout in layouts(array.shape):
            if not (every_layout or "strided" in layout.words):
                continue
            # A random mask may be drawn in memory order, and one element can't be overwritten as if it were many.
            if (layout.permutes and is_input and point.is_random) or (layout.repeated and written):
                continue
            if dense := _repeating(backward, name, layout.values_for(array)) if layout.repeated else backward:
                yield _Try(dense, name, layout, backward)


def _repeating(backward: Backward, name: str, values: np.ndarray) -> Backward | None:
    """The call with values that a broadcast can hold, unless those leave the layer's domain."""
    point = backward.point
    if name not in point.inputs:
        return Backward(point.with_inputs({}, tied=True), {**backward.upstream, name: values})
    dense = point.with_inputs({name: values}, tied=True)
    outputs = attempt(lambda: dense.outputs) if domain.is_usable(dense) else {}
    return (
        Backward(dense, backward.upstream)
        if same_shapes(outputs, point.outputs) and all(map(all_finite, outputs.values()))
        else None
    )


def _run(one: _Try, views: list[View]) -> Iterator[dict[str, np.ndarray]]:
    """The outputs, then the gradients."""
    runner, arrays = one.dense.point.runner, one.dense.point.arrays

    def viewed(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if one.name in arrays:
            views.append(one.layout.hold(arrays[one.name]))
            arrays[one.name] = views[-1].array
        return arrays

    if one.is_input:
        yield snapshot(runner.live_forward(viewed(runner.copied(arrays))))
    if one.dense.gradients:
        outputs, pull = runner.live_vjp(viewed(runner.copied(arrays)))
        yield snapshot(pull(viewed(upstream_for(outputs, one.dense.upstream))))


def _has_cancelled(one: _Try, *gradients: np.ndarray) -> bool:
    """Over the repeats of a broadcast, a weight's gradient can cancel to zero, as a bias's does before a batch norm.

    Its terms are as large as the gradients are without the broadcast, and their errors are equal, so they add up.
    """
    point, finer = one.dense.point, one.ordinary.finer
    shape = {**point.inputs, **one.dense.upstream}[one.name].shape
    terms = max(map(scale_of, finer.gradients.values()), default=0.0) if finer else 0.0
    repeats = math.prod(shape[axis] for axis in one.layout.repeated)
    allowed = point.arithmetic.relative_error(0) * terms * math.sqrt(repeats)
    return all(bool((np.abs(wide(gradient)) <= allowed).all()) for gradient in gradients)


def _refusal(one: _Try, builder: ResultBuilder, compared: set[tuple[str, str]]) -> str:
    """Compares what the view gives. The text is that of the layer's exception, if it raised one."""
    point, views = one.dense.point, list[View]()
    expected, results, why = {**point.outputs, **one.dense.gradients}, dict[str, np.ndarray](), ""
    try:
        for found in _run(one, views):
            results |= found
    except KernelError as error:
        for fault in error.faults:
            builder.add_fault(point, fault, f"when {one}: ")
    except Exception as error:
        if isinstance(error, ContractError | IncompleteError) or not raised_by_layer(error):
            raise
        why = describe_exception(error)[0]
    for name in filter(results.__contains__, expected):
        if identical(results[name], expected[name]) and (one.layout.repeated or (point.case.id, name) in compared):
            continue  # it would add nothing to the record
        if one.layout.repeated and name in point.runner.weights and _has_cancelled(one, results[name], expected[name]):
            builder.excuse(excuses.CANCELLING, point.case, expected[name].size)
            continue
        compared.add((point.case.id, name))
        limit, source = bound(point, name, one.dense).times(2), "a dense array gives"
        headline, kind = f"{{subject}} changes when {one}", f"view of {one.name}"
        if not builder.compare(
            point, spoken(name, point.arrays), results[name], expected[name], limit, source, headline, kind
        ):
            return why
    if any(view.spilled for view in views):
        builder.add(point, f"the layer writes between the elements when {one}", kind=f"spill of {one.name}")
    return why
