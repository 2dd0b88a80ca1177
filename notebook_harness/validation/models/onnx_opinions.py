"""One ONNX node against the reference evaluator, which has faults of its own. If the two differ, others are asked."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from notebook_harness.adapters.onnx.layer import OnnxNode
from notebook_harness.core.result import Result, Status
from notebook_harness.core.runner import attempt, call_layer, named_outputs
from notebook_harness.judging.effort import QUICK
from notebook_harness.judging.point import Point, same_shapes
from notebook_harness.judging.validation import Recording, Validation
from notebook_harness.numerics.floats import EPS64, as_type, identical
from notebook_harness.validation.models.recorded import as_a_part, coarsest, recorded_spec, skipped
from notebook_harness.validation.running import run_check

_LONGEST_CAUSE = 300
#: How many of a node's attributes and optional inputs are left out at once.
_MOST_OPTIONS = 2


def node_validation(
    node: OnnxNode, inputs: Mapping[str, np.ndarray], outputs: Iterable[np.ndarray], options: Mapping[str, Any]
) -> Validation:
    dtype = coarsest(node, inputs, *(y.dtype for y in outputs))
    return Validation(
        recorded_spec(node, inputs, dtype, batched=False, **options), recording=Recording(QUICK, None, EPS64)
    )


def judge_node(node: OnnxNode, validation: Validation, options: Mapping[str, Any]) -> Result:
    if validation.dropped:
        result = skipped("reference", "the reference evaluator can't run it", unverified=True)
        return replace(result, message=f"{result.message}: {validation.dropped[0].reason[:_LONGEST_CAUSE]}")
    point = validation.points[0]
    inputs = dict(zip(point.spec.keywords, point.inputs.values(), strict=True))
    result = as_a_part(run_check("reference", validation))
    if result.status == Status.PASSED:
        return replace(result, message="matches the reference evaluator")
    if result.status != Status.FAILED:
        return result
    # The evaluator gives an old operator its newest meaning, so it is asked about the node as converted to that.
    if (converted := node.judged_at_the_newest_opset(inputs)) and (again := _agreement(converted, inputs, options)):
        return replace(again, message="matches the reference evaluator, once converted to the newest opset")
    doubt = _doubt(node, point, inputs, options)
    return (
        skipped("reference", f"ONNX Runtime and the reference evaluator differ, but {doubt}", True) if doubt else result
    )


def _outputs(node: OnnxNode, inputs: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    return attempt(lambda: named_outputs(call_layer(node.forward, **inputs)))


def _agreement(node: OnnxNode, inputs: Mapping[str, np.ndarray], options: Mapping[str, Any]) -> Result | None:
    """The pass, if both sides run the node and agree."""
    if not (outputs := _outputs(node, inputs)):
        return None
    result = run_check("reference", node_validation(node, inputs, outputs.values(), options))
    return as_a_part(result) if result.status == Status.PASSED else None


def _doubt(node: OnnxNode, point: Point, inputs: Mapping[str, np.ndarray], options: Mapping[str, Any]) -> str:
    """Why the difference can't be laid to the runtime; empty if it can."""
    assert point.reference is not None
    if not same_shapes(point.outputs, point.reference.outputs):
        inferred = node.inferred_shapes(inputs)
        if None not in inferred:
            return (
                "ONNX's shape inference sides with the runtime"
                if inferred == [y.shape for y in point.outputs.values()]
                else ""
            )
    widened = {name: as_type(x, np.float64) for name, x in inputs.items()}
    if _agreement(node.for_inputs(widened), widened, {**options, "precision": point.case.dtype}):
        return ""  # the runtime's own float64 kernel sides with the evaluator
    simplified = [(list[str](), node, dict(inputs))]
    for _ in range(_MOST_OPTIONS):
        simplified = [
            ([*gone, option], less, kept)
            for gone, one, given in simplified
            for option, less, kept in one.without_each_option(given)
        ]
        for gone, simpler, kept in simplified:
            if _agreement(simpler, kept, options):
                ignored = all(map(identical, _outputs(simpler, kept).values(), point.outputs.values()))
                return "" if ignored else f"only through its {' and its '.join(gone)}, without which they agree"
    return ""
