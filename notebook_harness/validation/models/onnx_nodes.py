"""Validates an ONNX file: each node on the inputs that it really receives, and the graph as a whole."""

import bisect
import contextlib
import copy
import tempfile
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from notebook_harness.adapters.onnx import files as onnx_files
from notebook_harness.adapters.onnx.layer import (
    InSteps,
    OnnxGraph,
    OnnxNode,
    Step,
    is_judged,
    is_random,
    model_of,
    reads,
)
from notebook_harness.core.result import Result, Status
from notebook_harness.core.runner import call_layer, named_outputs
from notebook_harness.core.spec import input_name
from notebook_harness.core.summary import PartSummary, Summary
from notebook_harness.errors import UsageError
from notebook_harness.judging.batch_axes import BatchAxis, Batching, find_axes, resized
from notebook_harness.judging.bounds import bound
from notebook_harness.judging.effort import THOROUGH
from notebook_harness.judging.messages import counted, describe_exception, spoken
from notebook_harness.judging.results import ResultBuilder
from notebook_harness.judging.validation import Validation
from notebook_harness.numerics.floats import epsilon
from notebook_harness.validation.models import verdict
from notebook_harness.validation.models.onnx_batch import BatchTrace, refuses_a_larger_batch
from notebook_harness.validation.models.onnx_opinions import judge_node, node_validation
from notebook_harness.validation.models.recorded import (
    as_a_part,
    coarsest,
    recorded_spec,
    skipped,
    starting_a_nan,
    validation_of,
)
from notebook_harness.validation.models.spec import ModelSpec
from notebook_harness.validation.running import run_check

_LONGEST_CAUSE = 300
#: In elements of one input.
_SHARED = 64


def validate_nodes(spec: ModelSpec, target: str) -> Summary:
    model = onnx_files.load(spec.model)
    walk = _Walk(spec, model, *_runnable_inputs(spec, model))
    parts = verdict.assign_blame(walk.parts(), spec.expect)
    results = [verdict.conclude(check, parts, spec, target, "node") for check in spec.selected_checks]
    if spec.inputs is None:
        drawn = "real inputs: these were drawn (--inputs FILE.npz gives examples)"
        results[0] = replace(results[0], unverified=(*results[0].unverified, drawn))
    opsets = ", ".join(f"{opset.domain or 'opset'} {opset.version}" for opset in model.opset_import)
    inputs = ", ".join(f"{name} {_shapes([x])} {x.dtype}" for name, x in walk.inputs.items())
    return Summary(
        spec.title,
        tuple(results),
        f"{Path(spec.model).name}: {counted(len(model.graph.node), 'node')}, {opsets}\ninputs: {inputs}",
        versions={"onnx": onnx.__version__, "onnxruntime": onnxruntime.__version__},
        parts=verdict.without_evidence(parts),
    )


def _cause(error: BaseException) -> str:
    return describe_exception(error)[0][:_LONGEST_CAUSE]


def _shapes(values: list[Any]) -> str:
    return ", ".join(("×".join(map(str, x.shape)) or "scalar") if hasattr(x, "shape") else "sequence" for x in values)


def _runnable_inputs(spec: ModelSpec, model: onnx.ModelProto) -> tuple[dict[str, np.ndarray], OnnxGraph | str]:
    """The inputs, and the whole graph or else why ONNX Runtime won't load it."""
    given = spec.inputs is not None
    choices = [onnx_files.given_inputs(model, spec.inputs)] if given else onnx_files.drawn_inputs(model, spec.seed)
    whole, errors = OnnxGraph(spec.model, [value.name for value in onnx_files.graph_inputs(model)]), []
    try:
        whole.load()
    except Exception as error:
        return next(iter(choices)), f"ONNX Runtime can't load the whole graph: {_cause(error)}"
    for inputs in choices:
        try:
            whole.run(list(inputs.values()))
        except Exception as error:
            errors.append(f"of shape {_shapes(list(inputs.values()))}: {_cause(error)}")
        else:
            return inputs, whole
    advice = "Check their shapes and values." if given else "Give real ones with --inputs FILE.npz, or inputs=."
    raise UsageError(f"{spec.model} doesn't run on {'the' if given else 'drawn'} inputs {errors[0]}\n{advice}")


class _Walk:
    """Runs the graph a node at a time."""

    def __init__(
        self, spec: ModelSpec, model: onnx.ModelProto, inputs: dict[str, np.ndarray], whole: OnnxGraph | str
    ) -> None:
        self.spec, self.model, self.inputs, self.whole, self.checks = spec, model, inputs, whole, spec.selected_checks
        self.options = {name: getattr(spec, name) for name in ("precision", "tolerance", "seed")}
        self.real: dict[str, Any] = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer} | inputs
        self.nodes, self.steps = list(model.graph.node), list[Step]()
        self.outputs = [value.name for value in model.graph.output]
        self.is_random = False
        self.passes: dict[Hashable, tuple[Validation, Result]] = {}
        self.sessions: dict[bytes, onnxruntime.InferenceSession] = {}
        self.batching, self.trace = self._input_batching(), None
        if "batch" in self.checks and isinstance(whole, OnnxGraph) and isinstance(self.batching, Batching):
            self.trace = BatchTrace(self._validation(whole).points[0], self.batching, self.real)

    def _validation(self, graph: OnnxGraph, batching: Batching | None = None) -> Validation:
        dtype = coarsest(graph, self.inputs, *(x.dtype for x in self.real.values() if is_judged(x) and x.size > 1))
        spec = recorded_spec(graph, self.inputs, dtype, **self.options)
        return validation_of(spec, batching, epsilon(dtype), if_small=THOROUGH)

    def _input_batching(self) -> Batching | Result:
        if not self.spec.batched:
            return skipped("batch", "the model has no batch axis")
        if (symbol := onnx_files.batch_symbol(self.model)) is None:
            return skipped("batch", "no input has a symbolic batch axis", unverified=True)
        shapes = {value.name: onnx_files.declared_shape(value) or () for value in onnx_files.graph_inputs(self.model)}
        axes = {
            name: tuple(BatchAxis(n) for n, size in enumerate(shape) if size == symbol)
            for name, shape in shapes.items()
        }
        size = next(self.inputs[name].shape[found[0].index] for name, found in axes.items() if found)
        named = {input_name(name): found for name, found in axes.items() if found}
        return Batching(size, named) if size else skipped("batch", "the batch is empty", unverified=True)

    def parts(self) -> list[PartSummary]:
        visited = [(node, self._visit(number, node)) for number, node in enumerate(self.nodes)]
        if "reference" in self.checks and (first := self._first_nan()) is not None:
            node, part = visited[first]
            result, *others = part.results
            if self.spec.inputs is not None or self._with_nan(reads(node)):
                result = starting_a_nan("reference")
            else:  # drawn inputs may lie outside the model's domain
                result = replace(result, unverified=(*result.unverified, "outputs that are NaN on drawn inputs"))
            visited[first] = node, replace(part, results=(result, *others))
        whole = self._whole_graph()
        # What a node does to the batch is a fault only if it shows in an output that is per sample.
        mixed = any(result.check == "batch" and result.status.is_failure for result in whole.results)
        feeding = {name for name in self.outputs if self.trace and self.trace.axes.get(name) != ()} if mixed else set()
        for node in reversed(self.nodes):
            feeding.update(reads(node) if feeding.intersection(node.output) else ())
        harmless = Result("batch", Status.SKIPPED, "it works across the batch, which reaches no sample's output")
        parts = [
            part
            if feeding.intersection(node.output)
            else replace(part, results=tuple(harmless if _mixes(r) else r for r in part.results))
            for node, part in visited
            if node.op_type != "Constant"
        ]
        return [whole, *parts]

    def _first_nan(self) -> int | None:
        """The node at which a NaN in the graph's outputs began: one with NaN among its weights, if there is such.

        A NaN that is masked on the way is no fault. Nor is a single one that the graph holds to fill with.
        """
        written = {name for node in self.nodes if node.op_type != "Constant" for name in node.output}
        spoilt, origins = set() if self._with_nan(self.inputs) else set(self._with_nan(self.outputs)), {}
        for number, node in reversed(list(enumerate(self.nodes))) if spoilt else ():
            if written.intersection(node.output, spoilt):
                spoilt.update(given := self._with_nan(reads(node)))
                if not given or any(self.real[name].size > 1 for name in given if name not in written):
                    origins[number] = bool(given)
        return min(origins, key=lambda number: (not origins[number], number), default=None)

    def _with_nan(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if is_judged(self.real.get(name)) and np.isnan(self.real[name]).any()]

    def _name(self, number: int) -> str:
        return str(self.nodes[number].name or f"{self.nodes[number].op_type}_{number}")

    def _visit(self, number: int, node: onnx.NodeProto) -> PartSummary:
        names, outputs = reads(node), list(filter(None, node.output))
        part = PartSummary(self._name(number), node.op_type, depth=1)
        if missing := [name for name in names if name not in self.real]:
            return self._skipped(part, outputs, "its input comes from a node that could not be evaluated", missing[0])
        inputs = {name: self.real[name] for name in names}
        try:
            layer = OnnxNode(self.model, node, inputs, self.sessions)
        except (AttributeError, KeyError, ValueError) as error:
            return self._skipped(part, outputs, "it takes a value that is no tensor", _cause(error))
        try:
            layer.run(list(inputs.values()))
            start = time.perf_counter()
            self.real.update(zip(outputs, layer.run(list(inputs.values())), strict=True))
        except Exception as error:
            with contextlib.suppress(Exception):  # so that the nodes after it still get their inputs
                self.real.update(zip(outputs, layer.evaluated.run(list(inputs.values())), strict=True))
            return self._skipped(part, outputs, "ONNX Runtime can't run it", _cause(error))
        seconds, given = time.perf_counter() - start, [self.real[name] for name in outputs]
        self.steps.append(Step(layer, names, outputs))
        self.is_random |= (random := is_random(node, self.real))
        judged = inputs and all(map(is_judged, (*inputs.values(), *given))) and not random
        validation, result = self._judged(layer, inputs, given) if judged else (None, None)
        why = "it is random, or works on sequences, strings or narrow floats"
        results = [result or skipped("reference", why, bool(inputs) or random)] if "reference" in self.checks else []
        if self.trace:
            results.append(self.trace.follow(layer, names, outputs, validation))
        shapes = f"{_shapes(list(inputs.values()))} → {_shapes(given)}"
        return replace(part, shapes=shapes, seconds=seconds, results=tuple(results))

    def _judged(
        self, node: OnnxNode, inputs: dict[str, np.ndarray], outputs: list[np.ndarray]
    ) -> tuple[Validation, Result | None]:
        """Each block of an exported model works out the same few sizes again, so a pass on so few values is shared."""
        is_small = all(x.size <= _SHARED for x in inputs.values())
        key = (node.fingerprint, *((x.shape, x.tobytes()) for x in inputs.values())) if is_small else None
        if key in self.passes:
            return self.passes[key]
        validation = node_validation(node, inputs, outputs, self.options)
        result = judge_node(node, validation, self.options) if "reference" in self.checks else None
        if key and result and result.status == Status.PASSED:
            self.passes[key] = validation, replace(result, seconds=0.0)
        return validation, result

    def _skipped(self, part: PartSummary, outputs: list[str], reason: str, detail: str) -> PartSummary:
        if self.trace:
            self.trace.lose(outputs)
        result = Result("reference", Status.SKIPPED, f"{reason}: {detail}", unverified=(f"reference: {reason}",))
        return replace(part, results=(result,) if "reference" in self.checks else ())

    def _whole_graph(self) -> PartSummary:
        checks = [check for check in self.checks if check != "reference"]
        part = PartSummary("", self.spec.title, _shapes(list(self.inputs.values())))
        if isinstance(self.whole, str) or self.is_random:
            why = self.whole if isinstance(self.whole, str) else "the graph draws random numbers, so no two runs agree"
            status = Status.INCOMPLETE if isinstance(self.whole, str) else Status.SKIPPED
            return replace(
                part, results=tuple(Result(c, status, why, unverified=(f"{c}: no whole run",)) for c in checks)
            )
        start = time.perf_counter()
        outputs, seconds = self.whole.forward(**self.inputs), time.perf_counter() - start
        self.whole.in_steps = InSteps(self.steps, self.real, list(self.inputs), self.outputs)
        runs = {"batch": self._batch, "serialization": self._serialization, "optimization": self._optimization}
        results = tuple(_timed(runs[check], self.whole) for check in checks)
        return replace(part, shapes=f"{part.shapes} → {_shapes(list(outputs))}", seconds=seconds, results=results)

    def _batch(self, graph: OnnxGraph) -> Result:
        if isinstance(batching := self.batching, Result):
            return batching
        size, point = batching.size, self._validation(graph).points[0]
        try:
            larger = point.runner.forward(batching.taken(point.inputs, resized(size, size + 1)))
        except Exception as error:
            return refuses_a_larger_batch(size, error)
        outputs = tuple(find_axes(y, size, larger[name], size + 1) for name, y in point.outputs.items())
        return run_check("batch", self._validation(graph, replace(batching, outputs=outputs)))

    def _held_to(self, graph: OnnxGraph, other: OnnxGraph, check: str, source: str, change: str) -> Result:
        """Whether another form of a graph gives the same outputs."""
        builder = ResultBuilder(validation := self._validation(graph), check)
        with builder.catching(point := validation.point(validation.cases[0])):
            got = named_outputs(call_layer(other.forward, **self.inputs))
            for name, y in point.outputs.items():
                headline = f"{change}, {{subject}} is {{pattern}}"
                builder.compare(point, spoken(name), got[name], y, bound(point, name).times(2), source, headline)
        return builder.conclude(f"gives the same outputs {change}", zeros_count=True)

    def _serialization(self, graph: OnnxGraph) -> Result:
        with tempfile.TemporaryDirectory(prefix="nh") as scratch:
            path = Path(scratch) / "model.onnx"
            onnx.save(copy.deepcopy(self.model), path, save_as_external_data=True, location="weights")
            loaded = OnnxGraph(path, list(self.inputs))
            return self._held_to(graph, loaded, "serialization", "the original gives", "after saving and loading")

    def _optimization(self, graph: OnnxGraph) -> Result:
        result = self._once_optimised(graph, self.spec.model)
        return self._located(result) if result.status == Status.FAILED else result

    def _once_optimised(self, graph: OnnxGraph, model: Any) -> Result:
        optimised = OnnxGraph(model, list(self.inputs), optimised=True)
        return self._held_to(graph, optimised, "optimization", "unoptimised it is", "once optimised")

    def _located(self, result: Result) -> Result:
        """Names the last node of the shortest start of the graph that optimising gets wrong."""
        number = bisect.bisect_left(range(len(self.nodes)), True, key=self._wrong_when_optimised)
        if number == len(self.nodes):
            return result
        where = f"the graph first goes wrong when it is optimised up to node {self._name(number)}"
        return replace(result, part=self._name(number), message=f"{result.message}\n  {where}")

    def _wrong_when_optimised(self, last: int) -> bool:
        needed = {name for node in self.nodes[last + 1 :] for name in reads(node)} | set(self.outputs)
        start = self.nodes[: last + 1]
        live = [name for node in start for name in node.output if name in needed and is_judged(self.real.get(name))]
        model = model_of(self.model, start, self.inputs, live, self.model.graph.initializer)
        graph, written = OnnxGraph(model, list(self.inputs)), {name for node in start for name in node.output}
        graph.in_steps = InSteps(
            [s for s in self.steps if written.issuperset(s.writes)], self.real, list(self.inputs), live
        )
        return bool(live) and self._once_optimised(graph, model).status == Status.FAILED


def _timed(check: Callable[[OnnxGraph], Result], graph: OnnxGraph) -> Result:
    start = time.perf_counter()
    return replace(as_a_part(check(graph)), seconds=time.perf_counter() - start)


def _mixes(result: Result) -> bool:
    return result.check == "batch" and result.status.is_failure
