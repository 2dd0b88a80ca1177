"""Validates an ONNX file: each node on the inputs that it really receives, and the graph as a whole."""

import bisect
import contextlib
import functools
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from notebook_harness.adapters import onnx_files
from notebook_harness.adapters.batching import BatchAxis, Batching, find_axes, one_more, take
from notebook_harness.adapters.onnx import OnnxGraph, OnnxNode, is_judged, is_random, model_of, reads
from notebook_harness.checks.evidence import counted, describe_exception
from notebook_harness.core.result import Result, Status
from notebook_harness.core.runner import named_outputs
from notebook_harness.core.summary import PartSummary, Summary
from notebook_harness.errors import UsageError
from notebook_harness.numerics.floats import as_type
from notebook_harness.validation.models import spot_checks, verdict
from notebook_harness.validation.models.onnx_batch import BatchTrace
from notebook_harness.validation.models.spec import ModelSpec
from notebook_harness.validation.models.spot import MismatchError, NotApplicableError, Spot, judge, ordinary, widened

#: Another right way to compute a value may be this many times as far from float64 as the plain way is.
_ROUNDING_MARGIN = 4
_LONGEST_CAUSE = 300


def validate_nodes(spec: ModelSpec, target: str) -> Summary:
    model = onnx_files.load(spec.model)
    walk = _Walk(spec, model, *_runnable_inputs(spec, model))
    parts = verdict.assign_blame(walk.parts(), spec)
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
    """Runs the graph a node at a time: in its own types, and beside that in float64."""

    def __init__(
        self, spec: ModelSpec, model: onnx.ModelProto, inputs: dict[str, np.ndarray], whole: OnnxGraph | str
    ) -> None:
        self.spec, self.model, self.inputs, self.checks = spec, model, inputs, spec.selected_checks
        self.real: dict[str, Any] = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer} | inputs
        self.exact: dict[str, Any] = {}
        self.nodes = list(model.graph.node)
        self.outputs = [value.name for value in model.graph.output]
        self.whole = whole if isinstance(whole, str) else self._spot(whole, inputs, len(self.nodes))
        if any(map(is_random, self.nodes)):
            self.whole = "the graph draws random numbers, so no two runs agree"
        self.batching = self._input_batching()
        self.trace = None
        if "batch" in self.checks and isinstance(self.whole, Spot) and isinstance(self.batching, Batching):
            self.trace = BatchTrace(self.whole, self.batching, list(inputs), self.real)

    def _spot(self, layer: OnnxGraph, inputs: dict[str, Any], leaves: int = 1) -> Spot:
        named = {f"input {name!r}": value for name, value in inputs.items()}
        return Spot(layer, named, self.spec.seed, self.spec.precision, self.spec.tolerance, leaves=leaves)

    def _input_batching(self) -> Batching | NotApplicableError:
        if not self.spec.batched:
            return NotApplicableError("the model has no batch axis")
        if (symbol := onnx_files.batch_symbol(self.model)) is None:
            return NotApplicableError("no input has a symbolic batch axis", unverified=True)
        shapes = [onnx_files.declared_shape(value) or () for value in onnx_files.graph_inputs(self.model)]
        axes = tuple(tuple(BatchAxis(n) for n, size in enumerate(shape) if size == symbol) for shape in shapes)
        size = next(x.shape[found[0].axis] for x, found in zip(self.inputs.values(), axes, strict=True) if found)
        return Batching(size, axes, ()) if size else NotApplicableError("the batch is empty", unverified=True)

    def parts(self) -> list[PartSummary]:
        visited = [(node, self._visit(number, node)) for number, node in enumerate(self.nodes)]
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

    def _name(self, number: int) -> str:
        return str(self.nodes[number].name or f"{self.nodes[number].op_type}_{number}")

    def _visit(self, number: int, node: onnx.NodeProto) -> PartSummary:
        names, outputs = reads(node), list(filter(None, node.output))
        part = PartSummary(self._name(number), node.op_type, depth=1)
        if missing := [name for name in names if name not in self.real]:
            return self._skipped(part, outputs, "its input comes from a node that could not be evaluated", missing[0])
        inputs = {name: self.real[name] for name in names}
        try:
            layer = OnnxNode(self.model, node, inputs)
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
        judged = node.op_type != "Constant" and all(map(is_judged, (*inputs.values(), *given))) and not is_random(node)
        spot = self._spot(layer, inputs)
        reference = spot.conclude("reference", _reference if judged else _not_judged)
        results = [reference] * ("reference" in self.checks)
        if self.trace:
            follow = functools.partial(self.trace.follow, layer, names, outputs, spot if judged else None)
            results.append(spot.conclude("batch", lambda _: follow()))
        # Where the two sides disagree, the gap is no rounding, and must not widen the whole graph's tolerance.
        if reference.status == Status.PASSED and isinstance(self.whole, Spot):
            self._carry_float64(layer, names, outputs)
        shapes = f"{_shapes(list(inputs.values()))} → {_shapes(given)}"
        return replace(part, shapes=shapes, seconds=seconds, results=tuple(results))

    def _skipped(self, part: PartSummary, outputs: list[str], reason: str, detail: str) -> PartSummary:
        if self.trace:
            self.trace.lose(outputs)
        result = Result("reference", Status.SKIPPED, f"{reason}: {detail}", unverified=(f"reference: {reason}",))
        return replace(part, results=(result,) * ("reference" in self.checks))

    def _carry_float64(self, layer: OnnxNode, inputs: list[str], outputs: list[str]) -> None:
        """Where the evaluator fails or strays to other shapes, the float64 run goes on from the real values."""
        with contextlib.suppress(Exception):
            found = layer.evaluated.run([as_type(self.exact.get(name, self.real[name]), np.float64) for name in inputs])
            self.exact |= {n: y for n, y in zip(outputs, found, strict=True) if y.shape == self.real[n].shape}

    def _rounding(self, name: str) -> float:
        if name not in self.exact or self.real[name].dtype.kind != "f":
            return 0.0
        return _ROUNDING_MARGIN * float(np.abs(ordinary(self.real[name]) - ordinary(self.exact[name])).max(initial=0))

    def _whole_graph(self) -> PartSummary:
        examiners: dict[str, Callable[[Spot], str]] = {
            "batch": self._batch,
            "serialization": self._serialization,
            "optimization": self._optimization,
        }
        checks = [check for check in self.checks if check in examiners]
        part = PartSummary("", self.spec.title, _shapes(list(self.inputs.values())))
        if isinstance(self.whole, str):
            status = Status.SKIPPED if any(map(is_random, self.nodes)) else Status.INCOMPLETE
            results = [Result(check, status, self.whole, unverified=(f"{check}: no whole run",)) for check in checks]
            return replace(part, results=tuple(results))
        start = time.perf_counter()
        outputs, seconds = self.whole.outputs, time.perf_counter() - start
        names = [name for name in self.outputs if is_judged(self.real.get(name))]
        self.whole.rounding = dict(zip(outputs, map(self._rounding, names), strict=False))
        results = [self.whole.conclude(check, examiners[check]) for check in checks]
        results = [self._located(r) if r.check == "optimization" and r.status == Status.FAILED else r for r in results]
        shapes = f"{part.shapes} → {_shapes(list(outputs.values()))}"
        return replace(part, shapes=shapes, seconds=seconds, results=tuple(results))

    def _batch(self, spot: Spot) -> str:
        if isinstance(self.batching, NotApplicableError):
            raise self.batching
        size, axes = self.batching.size, dict(zip(spot.inputs, self.batching.inputs, strict=True))
        try:
            larger = spot.run({name: take(x, axes[name], size, one_more(size)) for name, x in spot.inputs.items()})
        except Exception as error:
            raise MismatchError(f"it runs on a batch of {size}, but not of {size + 1}", _cause(error)) from None
        outputs = tuple(find_axes(y, larger[name], size) for name, y in spot.outputs.items())
        if None in outputs:
            spot.unverified.append("an output's samples can't be told apart")
        spot.batching = replace(self.batching, outputs=outputs)
        return spot_checks.batch(spot)

    def _serialization(self, spot: Spot) -> str:
        with tempfile.TemporaryDirectory(prefix="nh") as scratch:
            path = Path(scratch) / "model.onnx"
            onnx.save(onnx_files.load(self.spec.model), path, save_as_external_data=True, location="weights")
            got = named_outputs(OnnxGraph(path, list(self.inputs)).forward(*self.inputs.values()))
        headline = "after saving and loading, {subject} is {pattern}"
        spot.compare_outputs(got, spot.outputs, "the original gives", headline, sides=2)
        return "gives the same outputs after saving and loading"

    def _optimization(self, spot: Spot) -> str:
        optimised = OnnxGraph(self.spec.model, list(self.inputs), optimised=True)
        got = named_outputs(optimised.forward(*self.inputs.values()))
        spot.compare_outputs(got, spot.outputs, "unoptimised it is", "once optimised, {subject} is {pattern}", sides=2)
        return "the optimised graph gives the same outputs"

    def _located(self, result: Result) -> Result:
        """Names the last node of the shortest start of the graph that optimising gets wrong."""
        number = bisect.bisect_left(range(len(self.nodes)), True, key=self._wrong_when_optimised)
        if number == len(self.nodes):
            return result
        where = f"the graph first goes wrong when it is optimised up to node {self._name(number)}"
        return replace(result, part=self._name(number), message=f"{result.message}\n  {where}")

    def _wrong_when_optimised(self, last: int) -> bool:
        assert isinstance(self.whole, Spot)
        needed = {name for node in self.nodes[last + 1 :] for name in reads(node)} | set(self.outputs)
        start = self.nodes[: last + 1]
        live = [name for node in start for name in node.output if name in needed and is_judged(self.real.get(name))]
        with contextlib.suppress(Exception):
            model = model_of(self.model, start, self.inputs, live, self.model.graph.initializer)
            found = OnnxGraph(model, list(self.inputs), optimised=True).run(list(self.inputs.values()))
            relative = 2 * self.whole.relative
            return any(
                judge(name, y, self.real[name], relative, functools.partial(self._rounding, name))[1] is not None
                for name, y in zip(live, found, strict=True)
            )
        return False


def _mixes(result: Result) -> bool:
    return result.check == "batch" and result.status.is_failure


def _not_judged(spot: Spot) -> str:
    raise NotApplicableError("it is random, or works on sequences, strings or narrow floats", unverified=True)


def _reference(spot: Spot) -> str:
    if not spot.expected:
        try:
            spot.run(widened(spot.inputs), spot.wide_layer)
        except Exception as error:
            spot.unverified.append("the reference evaluator can't run it")
            raise NotApplicableError(f"the reference evaluator can't run it: {_cause(error)}") from None
    spot.compare_outputs(spot.outputs, spot.expected, "the reference evaluator gives")
    narrow = [y.dtype for y in spot.expected.values() if y.dtype.kind == "f" and y.dtype != np.float64]
    return "matches the reference evaluator" + "".join(f", in {dtype}" for dtype in narrow[:1])
