"""An ONNX graph, or one node of it, as a layer: run by ONNX Runtime, with the reference evaluator as its reference."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

from notebook_harness.core.layer import Layer
from notebook_harness.numerics.floats import as_type, is_float

_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
#: Before this opset these flatten every axis from `axis` on. The reference evaluator knows only the later meaning.
_FLATTENING, _FLATTENING_ENDS = ("Softmax", "LogSoftmax", "Hardmax"), 13
_FATAL_ONLY = 4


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


def is_random(node: onnx.NodeProto) -> bool:
    return node.op_type in _RANDOM or any(is_random(inner) for body in _bodies(node) for inner in body.node)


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

    def named_weights(self) -> dict[str, np.ndarray]:
        return {}

    def named_state(self) -> dict[str, np.ndarray]:
        return {}

    def with_arrays(self, arrays: Mapping[str, np.ndarray]) -> Self:
        return self

    def reset(self, state: Mapping[str, np.ndarray], seed: int) -> None:
        pass


class OnnxGraph(_Stateless):
    """Its outputs are those that can be judged."""

    def __init__(self, model: onnx.ModelProto | os.PathLike[str] | str, inputs: Sequence[str], optimised: bool = False):
        self._model, self._inputs, self._optimised = model, list(inputs), optimised
        self._session: onnxruntime.InferenceSession | None = None

    def load(self) -> onnxruntime.InferenceSession:
        self._session = self._session or session(self._model, self._optimised)
        return self._session

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        return list(self.load().run(None, dict(zip(self._inputs, inputs, strict=True))))

    def forward(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(filter(is_judged, self.run(inputs)))


class OnnxNode(OnnxGraph):
    def __init__(self, model: onnx.ModelProto, node: onnx.NodeProto, inputs: Mapping[str, Any]) -> None:
        alone = model_of(model, [node], inputs, list(filter(None, node.output)))
        super().__init__(alone, list(inputs))
        self.evaluated = EvaluatedNode(alone, inputs)

    def independent_reference(self) -> Layer:
        return self.evaluated


class EvaluatedNode(_Stateless):
    """In the types that it is given. Where the operator won't take those, in the model's own."""

    def __init__(self, model: onnx.ModelProto, examples: Mapping[str, Any]) -> None:
        self._model = model
        self._types = {name: getattr(value, "dtype", None) for name, value in examples.items()}
        node, opsets = model.graph.node[0], {opset.domain: opset.version for opset in model.opset_import}
        self._flattens = node.op_type in _FLATTENING and not node.domain and opsets[""] < _FLATTENING_ENDS
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        self._known_wrong = (
            node.op_type == "AveragePool" and attributes.get("ceil_mode") and attributes.get("count_include_pad")
        )
        if node.op_type == "BatchNormalization" and len(node.output) == 1 and not attributes.get("training_mode"):
            # Before opset 14 the evaluator takes any node that has a momentum to be training.
            kept = [attribute for attribute in node.attribute if attribute.name != "momentum"]
            inferring = onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output, attribute=kept)
            self._model = model_of(model, [inferring], examples, node.output)
            next(opset for opset in self._model.opset_import if not opset.domain).version = max(opsets[""], 15)
        if self._flattens:
            self._axis = next((attribute.i for attribute in node.attribute), 1)
            last_axis = onnx.helper.make_node(node.op_type, node.input, node.output, axis=-1)
            self._model = model_of(model, [last_axis], examples, node.output)

    @functools.cached_property
    def _evaluator(self) -> ReferenceEvaluator:
        return ReferenceEvaluator(self._model)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        if self._known_wrong:
            raise NotImplementedError("with ceil_mode, it counts what lies past the padding into the average")
        if self._flattens:
            flat = inputs[0].reshape(*inputs[0].shape[: self._axis], -1)
            return [self._run([flat])[0].reshape(inputs[0].shape)]
        try:
            return self._run(inputs)
        except Exception:
            types = self._types.values()
            return self._run(
                [as_type(x, t) if t is not None and is_float(t) else x for x, t in zip(inputs, types, strict=True)]
            )

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        outputs = self._evaluator.run(None, dict(zip(self._types, inputs, strict=True)))
        return [y if isinstance(y, list) else np.asarray(y) for y in outputs]

    def forward(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(filter(is_judged, self.run(inputs)))
