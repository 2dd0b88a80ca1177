"""An ONNX graph, or one node of it, as a layer: run by ONNX Runtime, with the reference evaluator as its reference."""

import copy
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx
import onnx.version_converter
import onnxruntime
from onnx.reference import ReferenceEvaluator

from notebook_harness.core.layer import Layer
from notebook_harness.numerics.floats import as_type, is_float
from notebook_harness.numerics.tolerance import nudged

_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
_FATAL_ONLY = 4
_MOST_AXES = 8


def session(model: onnx.ModelProto | os.PathLike[str] | str, optimised: bool = False) -> onnxruntime.InferenceSession:
    onnxruntime.disable_telemetry_events()
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimised else levels.ORT_DISABLE_ALL
    options.log_severity_level = _FATAL_ONLY  # its errors come as exceptions too
    in_memory = isinstance(model, onnx.ModelProto)
    options.intra_op_num_threads = int(in_memory)  # a pool of threads for each node costs more than it saves
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else os.fspath(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def is_judged(value: Any) -> bool:
    """Sequences, strings and 8-bit floats are passed on, but not compared."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "fiub" and value.dtype.type.__module__ == "numpy"


def reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what the bodies of an If or a Loop take from around them."""
    names = list(node.input)
    for body in _bodies(node):
        own = {value.name for value in (*body.input, *body.initializer)} | {n for i in body.node for n in i.output}
        used = [name for inner in body.node for name in reads(inner)] + [value.name for value in body.output]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(filter(None, names)))


def _bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def is_random(node: onnx.NodeProto, values: Mapping[str, Any]) -> bool:
    """A Dropout is, unless its third input is known to say that it isn't training."""
    training = node.op_type == "Dropout" and any(node.input[2:]) and bool(values.get(node.input[2], True))
    return (
        node.op_type in _RANDOM
        or training
        or any(is_random(inner, values) for body in _bodies(node) for inner in body.node)
    )


def model_of(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    inputs: Mapping[str, Any],
    outputs: Sequence[str],
    weights: Sequence[onnx.TensorProto] = (),
) -> onnx.ModelProto:
    """Some of a model's nodes, for inputs of the types of these examples and of any shape."""
    declared = [onnx.helper.make_value_info(name, _type_of(value)) for name, value in inputs.items()]
    results = [onnx.helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = onnx.helper.make_graph(nodes, "part", declared, results, weights)
    return onnx.helper.make_model(
        graph, opset_imports=model.opset_import, functions=model.functions, ir_version=max(model.ir_version, 4)
    )


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list):
        return onnx.helper.make_sequence_type_proto(_type_of(value[0] if value else np.zeros(0, np.float32)))
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(value.dtype), None)


class _Stateless(Layer):
    """A node's weights are among its inputs, and a graph's are out of reach."""

    is_recorded, has_finer_copy, may_spoil_inputs = True, False, False

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        raise NotImplementedError

    def forward(self, /, **inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        """Those outputs that can be judged."""
        return tuple(filter(is_judged, self.run(list(inputs.values()))))

    def named_weights(self) -> dict[str, np.ndarray]:
        return {}

    def named_state(self) -> dict[str, np.ndarray]:
        return {}

    def with_arrays(self, arrays: Mapping[str, np.ndarray]) -> Self:
        return self

    def reset(self, state: Mapping[str, np.ndarray], seed: int) -> None:
        pass


class OnnxGraph(_Stateless):
    def __init__(self, model: onnx.ModelProto | os.PathLike[str] | str, inputs: Sequence[str], optimised: bool = False):
        self._model, self._inputs, self._optimised = model, list(inputs), optimised
        self._session: onnxruntime.InferenceSession | None = None
        #: The same graph, run a node at a time, on which its bounds are measured.
        self.in_steps: Layer | None = None

    def load(self) -> onnxruntime.InferenceSession:
        self._session = self._session or session(self._model, self._optimised)
        return self._session

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        return list(self.load().run(None, dict(zip(self._inputs, inputs, strict=True))))

    def independent_reference(self) -> Layer | None:
        return self.in_steps


class OnnxNode(OnnxGraph):
    def __init__(
        self,
        model: onnx.ModelProto,
        node: onnx.NodeProto,
        inputs: Mapping[str, Any],
        loaded: dict[bytes, onnxruntime.InferenceSession] | None = None,
    ) -> None:
        """Nodes that are given one `loaded`, and have one fingerprint, share a session."""
        self._whole, self._node, self._loaded = model, node, {} if loaded is None else loaded
        nameless = _nameless(node, list(inputs))
        names = list(inputs) if _bodies(node) else [f"input {number}" for number in range(len(inputs))]
        examples = dict(zip(names, inputs.values(), strict=True))
        self._alone = model_of(model, [nameless], examples, list(filter(None, nameless.output)))
        super().__init__(self._alone, names)
        self.evaluated = EvaluatedNode(self._alone, examples)
        #: The same for nodes that differ only in their names.
        self.fingerprint: bytes = self._alone.graph.SerializeToString()

    def load(self) -> onnxruntime.InferenceSession:
        if self._session is None:
            self._session = self._loaded[self.fingerprint] = self._loaded.get(self.fingerprint) or session(self._alone)
        return self._session

    def independent_reference(self) -> Layer:
        return self.evaluated

    def for_inputs(self, inputs: Mapping[str, Any]) -> "OnnxNode":
        return OnnxNode(self._whole, self._node, inputs)

    def _with_shapes(self, inputs: Mapping[str, np.ndarray]) -> onnx.ModelProto:
        """Inputs of a few elements are given as constants, since they may be the sizes of the outputs."""
        shaped = onnx.ModelProto.FromString(self._alone.SerializeToString())
        for value, x in zip(shaped.graph.input, inputs.values(), strict=True):
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, x.shape))
        named = zip(self._inputs, inputs.values(), strict=True)
        small = {name: x for name, x in named if x.dtype.kind in "iu" and x.size <= _MOST_AXES}
        shaped.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in small.items())
        return onnx.shape_inference.infer_shapes(shaped)

    def inferred_shapes(self, inputs: Mapping[str, np.ndarray]) -> list[tuple[int, ...] | None]:
        """Of the outputs, as the specification gives them; None where it can't."""
        types = [value.type.tensor_type for value in self._with_shapes(inputs).graph.output]
        known = [t.HasField("shape") and all(dim.HasField("dim_value") for dim in t.shape.dim) for t in types]
        return [tuple(dim.dim_value for dim in t.shape.dim) if k else None for t, k in zip(types, known, strict=True)]

    def judged_at_the_newest_opset(self, inputs: Mapping[str, np.ndarray]) -> "OnnxNode | None":
        """The runtime still gets this very node. None if ONNX's converter can't restate it."""
        twin, shaped = copy.copy(self), self._with_shapes(inputs)
        del shaped.graph.initializer[:]
        try:
            newest = onnx.version_converter.convert_version(shaped, onnx.defs.onnx_opset_version())
        except (RuntimeError, onnx.version_converter.ConvertError):
            return None
        twin.evaluated = EvaluatedNode(newest, dict(zip(self._inputs, inputs.values(), strict=True)))
        return twin

    def without_each_option(
        self, inputs: Mapping[str, np.ndarray]
    ) -> Iterator[tuple[str, "OnnxNode", dict[str, np.ndarray]]]:
        """The node less one attribute or one optional input, with the name of that, and the inputs that remain."""
        for number, attribute in enumerate(self._node.attribute):
            simpler = onnx.NodeProto.FromString(self._node.SerializeToString())
            del simpler.attribute[number]
            yield f"attribute {attribute.name}", OnnxNode(self._whole, simpler, inputs), dict(inputs)
        opset = {found.domain: found.version for found in self._whole.opset_import}.get(self._node.domain, 1)
        known = onnx.defs.has(self._node.op_type, opset, self._node.domain)
        declared = onnx.defs.get_schema(self._node.op_type, opset, self._node.domain).inputs if known else []
        for number, (name, formal) in enumerate(zip(self._node.input, declared, strict=False)):
            if name and formal.option == formal.option.Optional:
                simpler = onnx.NodeProto.FromString(self._node.SerializeToString())
                simpler.input[number] = ""
                kept = {key: inputs[key] for key in reads(simpler)}
                yield f"input {formal.name}", OnnxNode(self._whole, simpler, kept), kept


def _nameless(node: onnx.NodeProto, inputs: Sequence[str]) -> onnx.NodeProto:
    """With its values named by their positions. A body refers to values by name, so its node stays as it is."""
    if _bodies(node):
        return node
    twin = onnx.NodeProto(op_type=node.op_type, domain=node.domain, overload=node.overload, attribute=node.attribute)
    twin.input.extend(name and f"input {inputs.index(name)}" for name in node.input)
    twin.output.extend(name and f"output {number}" for number, name in enumerate(node.output))
    return twin


class EvaluatedNode(_Stateless):
    """In the types that it is given. Where the operator won't take those, in the model's own."""

    def __init__(self, model: onnx.ModelProto, examples: Mapping[str, Any]) -> None:
        self._model = model
        self._types = {name: getattr(value, "dtype", None) for name, value in examples.items()}

    @functools.cached_property
    def _evaluator(self) -> ReferenceEvaluator:
        return ReferenceEvaluator(self._model)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        try:
            return self._run(inputs)
        except Exception:
            return self._run(_in_types(inputs, self._types.values()))

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        outputs = self._evaluator.run(None, dict(zip(self._types, inputs, strict=True)))
        return [y if isinstance(y, list) else np.asarray(y) for y in outputs]


@dataclass(frozen=True)
class Step:
    """One node of a graph, with the names of the values that it reads and writes."""

    node: OnnxNode
    reads: Sequence[str]
    writes: Sequence[str]


class InSteps(_Stateless):
    """A graph run a node at a time, unoptimised, so that what each hands on can be roughened."""

    def __init__(
        self, steps: Sequence[Step], real: Mapping[str, Any], inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        """`real` holds the weights, and a value of the right type for each input."""
        self._steps, self._real, self._inputs, self._outputs = steps, real, inputs, outputs
        self._roughness, self._noise = 0.0, np.random.default_rng(0)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        values = dict(
            zip(self._inputs, _in_types(inputs, (self._real[name].dtype for name in self._inputs)), strict=True)
        )
        for step in self._steps:
            if any(name in values for name in step.reads):
                found = step.node.run([values.get(name, self._real[name]) for name in step.reads])
                values |= (written := dict(zip(step.writes, found, strict=True)))
                # Small float arrays hold sizes and scales, which must stay as they are.
                stored = {
                    name: y for name, y in written.items() if self._roughness and is_judged(y) and y.size > _MOST_AXES
                }
                values |= nudged(stored, self._roughness, self._noise)
        return [values.get(name, self._real[name]) for name in self._outputs]

    def roughened(self, step: float) -> Layer:
        twin = InSteps(self._steps, self._real, self._inputs, self._outputs)
        twin._roughness = step
        return twin


def _in_types(values: Sequence[Any], types: Iterable[np.dtype | None]) -> list[Any]:
    return [as_type(x, t) if t is not None and is_float(t) else x for x, t in zip(values, types, strict=True)]
