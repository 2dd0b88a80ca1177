"""The `compile` check: the same calls to a layer under `torch.compile`, held to eager's bounds."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from notebook_harness.adapters.torch import compile_timing
from notebook_harness.adapters.torch.autograd import TorchFunction
from notebook_harness.adapters.torch.compile_timing import Race, Setting
from notebook_harness.adapters.torch.layer import TorchModule
from notebook_harness.adapters.torch.tensors import tensors_in, to_tensor
from notebook_harness.core.inputs import BATCH
from notebook_harness.core.layer import Layer
from notebook_harness.core.result import Finding, Result, Status, Table
from notebook_harness.core.runner import attempt
from notebook_harness.core.spec import Spec
from notebook_harness.core.values import follows_the_case
from notebook_harness.errors import IncompleteError, UsageError
from notebook_harness.judging import columns, domain
from notebook_harness.judging.backward import backward_at
from notebook_harness.judging.batch_axes import resized
from notebook_harness.judging.bounds import bound, keeping_ties
from notebook_harness.judging.compare import Compared, compare
from notebook_harness.judging.effort import QUICK, QUICK_BUT_MEASURED
from notebook_harness.judging.messages import counted, describe_exception, spoken
from notebook_harness.judging.point import Point, same_shapes
from notebook_harness.judging.results import ResultBuilder
from notebook_harness.judging.validation import Validation
from notebook_harness.numerics.floats import finite, identical, rms, wide
from notebook_harness.numerics.statistics import absolute_error
from notebook_harness.numerics.tolerance import Arrays

#: A point with no more elements than this has its small columns examined too.
_SMALL = 2**20


def can_compile(layer: Layer) -> bool:
    return isinstance(layer, TorchModule | TorchFunction)


@dataclass
class _Compiled:
    """One layer under one setting, on a series of points. The first is judged with its gradients."""

    points: list[Point]
    setting: Setting
    #: Of the first one's shapes, so they need no compiling, but with other kinds of values.
    extremes: list[Point] = field(default_factory=list)
    compared: list[tuple[Point, Compared]] = field(default_factory=list)
    #: Seconds of the first call, by phase.
    first_calls: dict[str, float] = field(default_factory=dict)
    #: For each point: the graphs that it added, and eager's and the compiled outputs.
    runs: list[tuple[int, Arrays, Arrays]] = field(default_factory=list)
    breaks: list[tuple[str, str]] = field(default_factory=list)

    def first_fault(self) -> Finding | None:
        """Call it under `fresh_compiler`."""
        first = self.points[0]
        self.layer = first.runner.source.compiled(self.setting.compile)
        runner, backward = first.runner.on(self.layer), backward_at(first)
        for point in self.points:
            graphs = compile_timing.graphs_compiled()
            outputs = self._timed("inference", runner.forward, point.arrays)
            self.runs.append((compile_timing.graphs_compiled() - graphs, point.outputs, outputs))
            finding = self._judge(point, outputs, point.outputs, point.finest.outputs)
            if finding and point is not first:
                shape = next(iter(point.inputs.values())).shape
                return replace(finding, headline=f"{finding.headline}, for inputs of shape {shape}")
            if not finding and point is first and backward.gradients:
                outputs, gradients = self._timed("training", runner.vjp, point.arrays, backward.upstream)
                finding = self._judge(
                    point, outputs, backward.training_run[0], point.finest.outputs, " with gradients on"
                )
                finding = finding or self._judge(
                    point, gradients, backward.gradients, backward.finer.gradients if backward.finer else {}
                )
            if finding:
                return finding
        for point in self.extremes:
            if finding := self._judge(point, runner.forward(point.arrays), point.outputs, point.finest.outputs):
                return replace(finding, headline=f"{finding.headline}, on {point.case}")
        return None

    def _timed(self, phase: str, call: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        found = call(*arguments)
        self.first_calls.setdefault(phase, time.perf_counter() - start)
        self.breaks = compile_timing.graph_breaks()
        return found

    def _judge(self, point: Point, compiled: Arrays, eager: Arrays, exact: Arrays, remark: str = "") -> Finding | None:
        """Compiling may keep more digits than eager does. It may not lose the float64 answer where eager holds it."""
        for name, y in eager.items():
            subject, got, limit = (
                spoken(name, point.arrays) + remark,
                compiled.get(name, np.zeros_like(y)),
                bound(point, name),
            )
            if (got.shape, got.dtype) != (y.shape, y.dtype):
                return Finding(
                    Status.FAILED, f"{subject} is {got.dtype} {got.shape}, but eager's is {y.dtype} {y.shape}"
                )
            label = point.case.id, f"{self.setting}: {subject}"
            compared, source = compare(got, y, limit.times(2), *label), "eager gives"
            if name in exact and exact[name] is not y:
                finer = compare(got, exact[name], limit, *label)
                if finer.ok and not compared.ok:
                    compared = finer
                elif compared.ok and not finer.ok and compare(y, exact[name], limit).ok:
                    compared, source = finer, "the reference, which eager matches, gives"
            if name in point.outputs and compared.expected is y:
                compared = columns.with_small_columns(point, name, compared, functools.partial(self._nearby, name))
            if name in point.inputs and compared.ok and compared.record.ratio:
                compared = _shared_among_ties(point, name, compared)
            self.compared.append((point, compared))
            if not compared.ok:
                arrays = {
                    **point.arrays,
                    "got": compared.got,
                    "expected": compared.expected,
                    "allowed": np.array(compared.allowed),
                }
                details = (compared.worst_element(source),)
                return Finding(Status.FAILED, f"{subject} is {compared.pattern()}", details, arrays=arrays)
        return None

    def _nearby(self, name: str, near: Point, _: object) -> tuple[np.ndarray, np.ndarray]:
        return near.runner.on(self.layer).forward(near.arrays)[name], near.outputs[name]

    def races(self) -> Iterator[tuple[str, Race]]:
        layers = (self.points[0].runner.layer, self.layer)
        for phase, first_call in self.first_calls.items():
            eager, compiled = (functools.partial(self._step, layer, phase == "training") for layer in layers)
            yield phase, compile_timing.race(eager, compiled, first_call)

    @functools.cached_property
    def _tensors(self) -> list[torch.Tensor]:
        return [to_tensor(x.copy()).to(self.layer.device) for x in self.points[0].inputs.values()]

    def _step(self, layer: Any, training: bool) -> None:
        """A bare call, without the harness's conversions."""
        with torch.set_grad_enabled(training):
            leaves = [x.detach().requires_grad_(training and x.is_floating_point()) for x in self._tensors]
            inputs, keywords = self.points[0].spec.call(leaf.clone() for leaf in leaves)
            returned = layer._call(*inputs, **keywords)
            if outputs := [y for y in tensors_in(returned) if y.requires_grad and training]:
                sources = [x for x in (*leaves, *layer._trainable().values()) if x.requires_grad]
                torch.autograd.grad(outputs, sources, [torch.ones_like(y) for y in outputs], allow_unused=True)

    def parts(self) -> Iterator[tuple[str, "_Compiled"]]:
        found, outer = [], self.points[0].spec
        for point in (*self.points, *self.extremes):
            layer, inputs, keywords = point.runner.prepare(point.arrays)
            found.append({part.name: part for part in layer.parts(*inputs, **keywords)})
        for name, part in found[0].items():
            options = {option: getattr(outer, option) for option in ("precision", "tolerance", "seed")}
            validation = Validation(Spec(part.layer, list(part.inputs), batched=False, **options))
            first = replace(validation.point(validation.cases[0]), effort=QUICK)
            series = [
                dict(zip(first.inputs, map(np.asarray, parts[name].inputs), strict=True))
                for parts in found[1:]
                if name in parts
            ]
            yield name, _Compiled([first, *map(first.with_inputs, series)], self.setting)


def _shared_among_ties(point: Point, name: str, compared: Compared) -> Compared:
    """Compiling may share a gradient among tied inputs in another way. It may not change their total.

    Zeros are left out, since they tie with constants too.
    """
    values, tie, counts = np.unique(wide(point.inputs[name]).ravel(), return_inverse=True, return_counts=True)
    tied, shape = (counts > 1) & (values != 0), compared.got.shape

    def totals(array: np.ndarray) -> np.ndarray:
        return np.bincount(tie, np.broadcast_to(finite(array), shape).ravel())[tied]

    if not tied.any():
        return compared
    label = compared.record.case, f"{compared.record.subject}, summed over each set of equal inputs,"
    limit = keeping_ties(point, name).times(2).mapped(totals)
    summed = compare(totals(compared.got), totals(compared.expected), limit, *label)
    return compared if summed.ok else summed


def _outcome(run: _Compiled, then: Any = None) -> Finding | None:
    """`then` is called after a clean run, while the compiled code is still there."""
    try:
        with compile_timing.fresh_compiler():
            return run.first_fault() or (then and then())
    except IncompleteError as error:
        return Finding(Status.INCOMPLETE, str(error))
    except Exception as error:
        headline, *details = [line for line in describe_exception(error) if line.strip()]
        return Finding(Status.CRASHED, headline, tuple(details))


def _smallest_wrong(run: _Compiled, status: Status) -> tuple[str, str] | None:
    """The deepest sub-module that goes wrong the same way when it alone is compiled, and how."""
    for name, inner in run.parts():
        if (finding := _outcome(inner)) and finding.status == status:
            deeper = _smallest_wrong(inner, status)
            path = name.partition(" (call ")[0]
            return (f"{path}.{deeper[0]}", deeper[1]) if deeper else (path, finding.headline)
    return None


def _series(point: Point) -> list[Point]:
    """The point, then its samples in batches of other sizes. The last shows if torch still recompiles."""
    if not (batching := point.batching) or not (size := batching.size):
        return [point]
    sizes = [
        n for n in dict.fromkeys(point.spec.allowed_sizes.get(BATCH) or (size + 1, 1, size + 2)) if n not in (0, size)
    ]
    allowed = [n for n in sizes if BATCH not in point.case.sizes or point.spec.allows({**point.case.sizes, BATCH: n})]
    others = [point.with_inputs(batching.taken(point.inputs, resized(size, n))) for n in allowed]
    return [point, *(other for other in others if attempt(lambda one: one.outputs, other))]


def _extremes(validation: Validation, point: Point) -> list[Point]:
    """Those on which eager is right, so that a difference is the compiler's."""
    kinds = ("negative", point.case.loud_values)
    drawn = any(map(follows_the_case, point.spec.arguments.values()))
    found = [replace(validation.point(replace(point.case, values=kind)), effort=QUICK) for kind in kinds if drawn]
    return [
        one
        for one in found
        if domain.is_usable(one)
        and same_shapes(attempt(lambda one: one.outputs, one), point.outputs)
        and all(compare(y, one.finest.outputs[name], bound(one, name)).ok for name, y in one.outputs.items())
    ]


def _invariance(first: Arrays, other: Arrays) -> str:
    """How far the samples that two batches share differ."""
    gaps = []
    for name, y in first.items():
        if y.ndim == other[name].ndim and y.shape != other[name].shape:
            shared = tuple(slice(min(a, b)) for a, b in zip(y.shape, other[name].shape, strict=True))
            a, b = y[shared], other[name][shared]
            gaps.append(0.0 if identical(a, b) else absolute_error(a, b).max() / (rms(a) or 1))
    return "–" if not gaps else f"{max(gaps):.1e} of the rms" if max(gaps) else "bit for bit"


@dataclass
class _Tables:
    times: list[tuple[str, ...]] = field(default_factory=list)
    sizes: list[tuple[str, ...]] = field(default_factory=list)
    breaks: dict[tuple[str, ...], None] = field(default_factory=dict)
    gains: list[str] = field(default_factory=list)

    def add(self, run: _Compiled, label: str) -> Finding | None:
        if not compile_timing.graphs_compiled():
            return Finding(Status.INCOMPLETE, "torch.compile captured no graph, so only eager code ran")
        for phase, race in run.races():
            self.times.append((label, phase, *race.cells))
            self.gains += [f"speed-up {race.speed_up[1]:.2f} with {label}"] if phase == "inference" else []
        _, eager, compiled = run.runs[0]
        for point, (graphs, other_eager, other_compiled) in zip(run.points, run.runs, strict=True):
            shape = "×".join(map(str, next(iter(point.inputs.values())).shape))
            moved = _invariance(eager, other_eager), _invariance(compiled, other_compiled)
            self.sizes.append((label, shape, str(graphs), *moved))
        return None

    def all(self) -> list[Table]:
        sizes = ("backend", "first input", "graphs compiled", "eager moves by", "compiled moves by")
        tables = (
            Table("Cost and gain", ("backend", "phase", *Race.COLUMNS), tuple(self.times)),
            Table("Recompiles and batch invariance, over batch sizes in this order", sizes, tuple(self.sizes)),
            Table("Graph breaks", ("reason", "place"), tuple(self.breaks)),
        )
        return [table for table in tables if table.rows]


def examine(validation: Validation) -> Result:
    builder, spec, tables, part = ResultBuilder(validation, "compile"), validation.spec, _Tables(), None
    try:
        settings = compile_timing.settings(spec.backends, spec.modes)
    except UsageError as error:
        return Result("compile", Status.INCOMPLETE, str(error))
    points = _first_of_each_dtype(validation)
    for point, setting in ((point, setting) for point in points.values() for setting in settings):
        label = f"{setting}, {point.case.dtype}" if len(points) > 1 else str(setting)
        run = _Compiled(_series(point), setting, _extremes(validation, point))
        finding = _outcome(run, functools.partial(tables.add, run, label))
        tables.breaks |= dict.fromkeys(run.breaks)
        for where, compared in run.compared:
            builder.record(where, compared)
        if finding:
            details = finding.details
            if finding.status != Status.INCOMPLETE and (smallest := _smallest_wrong(run, finding.status)):
                part = part or smallest[0]
                details += (f"the smallest sub-module that is wrong when compiled is {smallest[0]}: {smallest[1]}",)
            headline = f"compiled with {label}, {finding.headline}"
            builder.findings.append(replace(finding, headline=headline, details=details, kind=headline))
    builder.tables += tables.all()
    breaks = counted(len(tables.breaks), "graph break")
    claim = f"compiled results match eager's; {', '.join(tables.gains)}; {breaks}"
    return replace(builder.conclude(claim, zeros_count=True), part=part)


def _first_of_each_dtype(validation: Validation) -> Mapping[str, Point]:
    """Each case would be compiled anew, so the sweep is left to the other checks."""
    found: dict[str, Point] = {}
    for case in validation.cases:
        if case.dtype not in found:
            point = validation.point(case)
            small = sum(array.size for array in point.arrays.values()) <= _SMALL
            if not domain.outside(point := replace(point, effort=QUICK_BUT_MEASURED if small else QUICK)):
                found[case.dtype] = point
    return found
