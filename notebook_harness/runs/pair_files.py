"""`--pairs`: files of stored inputs and outputs, checked on the built-in layers that they name."""

import inspect
import json
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from notebook_harness.core.inputs import as_dtype
from notebook_harness.cuda import session
from notebook_harness.cuda.faults import KernelError
from notebook_harness.errors import IncompleteError, UsageError, unknown
from notebook_harness.judging.compare import compare
from notebook_harness.judging.messages import counted
from notebook_harness.judging.stored import declared
from notebook_harness.layers import CATALOGUE
from notebook_harness.numerics.floats import as_type, is_float
from notebook_harness.numerics.metrics import error_metric

_REQUIRED = ("op", "inputs", "expected", "dtype", "rtol", "atol")
_OPTIONAL = ("name", "attrs", "source")
#: Inputs that are int32, whatever the pair's dtype.
_INTEGER_INPUTS = ("valid_count", "indices", "labels", "sparse_indices", "sparse_indptr", "data_shape")
#: These are compared with scores in the data's type, so the float64 reference must get them rounded to it.
_SCORE_THRESHOLDS = ("threshold", "score_threshold")
#: In place of an output too large to store: its shape, some row numbers, and out[0, rows].
_SAMPLED = {"shape", "rows", "out_rows"}
_METRIC = "error_metric"

Outputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class Outcome:
    file: str
    pair: str
    #: A line for each output that the reference or the kernels got wrong.
    problems: tuple[str, ...]


@dataclass(frozen=True)
class PairsReport:
    outcomes: tuple[Outcome, ...]
    device: str

    @property
    def ok(self) -> bool:
        return not any(outcome.problems for outcome in self.outcomes)

    def __str__(self) -> str:
        failed = [outcome for outcome in self.outcomes if outcome.problems]
        lines = ["\n  ".join((f"{o.pair}  FAILED  in {o.file}", *o.problems)) for o in failed]
        held = f"{len(self.outcomes) - len(failed)} of {counted(len(self.outcomes), 'pair')} held"
        return "\n".join([*lines, f"{held}, on the built-in references and kernels (device: {self.device})"])


@dataclass(frozen=True)
class _StoredPair:
    file: str
    name: str
    #: What to hold against `expected`, by the words that a message uses for it.
    runs: Mapping[str, Callable[[], Outputs]]
    expected: Outputs
    rtol: float
    atol: float


def check_pair_files(paths: Iterable[str | Path], device: str | None = None) -> PairsReport:
    """A mistake in any file raises `UsageError`. A pair that doesn't hold is a result."""
    pairs = [pair for path in paths for pair in _read(Path(path))]
    with session.using(device=session.choose_device(device)) as chosen:
        return PairsReport(tuple(map(_check, pairs)), str(chosen.device))


def _read(path: Path) -> list[_StoredPair]:
    try:
        entries = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}") from None
    if not (isinstance(entries, list) and entries and all(isinstance(entry, dict) for entry in entries)):
        raise UsageError(f"{path} must hold a list of pairs, each an object with {', '.join(_REQUIRED)}")
    pairs = []
    for number, entry in enumerate(entries):
        name = str(entry.get("name", f"pair {number}"))
        try:
            pairs.append(_pair(str(path), name, entry))
        except TypeError as error:  # a UsageError, or an attribute that a network's node doesn't take
            raise UsageError(f"{path}, {name}: {error}") from None
    return pairs


def _pair(file: str, name: str, entry: dict[str, Any]) -> _StoredPair:
    _check_keys("key", entry, _REQUIRED, _OPTIONAL)
    for key in ("attrs", "inputs", "expected"):
        if not isinstance(entry.get(key, {}), dict) or not (key == "attrs" or entry[key]):
            raise UsageError(f"{key} must be an object that maps names to values")
    for key in ("rtol", "atol"):
        if not (isinstance(entry[key], numbers.Real) and 0 <= entry[key] < math.inf):
            raise UsageError(f"{key} must be a number, 0 or more; got {entry[key]!r}")
    if entry["op"] not in (*CATALOGUE, _METRIC):
        raise unknown("op", entry["op"], CATALOGUE)
    dtype, attrs = as_dtype(str(entry["dtype"])), entry.get("attrs", {})
    inputs = {key: _input(key, value, dtype) for key, value in entry["inputs"].items()}
    expected = {key: _array(f"expected {key}", value) for key, value in entry["expected"].items()}
    runs = _metric_runs(attrs, inputs) if entry["op"] == _METRIC else _layer_runs(entry["op"], attrs, inputs, dtype)
    return _StoredPair(file, name, runs, expected, entry["rtol"], entry["atol"])


def _check_keys(kind: str, given: Mapping[str, Any], required: tuple[str, ...], optional: tuple[str, ...]) -> None:
    for key in given:
        if key not in (*required, *optional):
            raise unknown(kind, key, (*required, *optional))
    if missing := [key for key in required if key not in given]:
        raise UsageError(f"it has no {' and no '.join(missing)}")


def _array(what: str, value: Any) -> np.ndarray:
    try:
        array = np.array(value)
    except ValueError:
        raise UsageError(f"{what} has rows of different lengths") from None
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{what} must hold only numbers")
    return array


def _input(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    given = _array(f"input {name}", value)
    with np.errstate(all="ignore"):
        array = given.astype(np.int32 if name in _INTEGER_INPUTS else dtype)
    if not is_float(array.dtype) and not np.array_equal(array, given):
        raise UsageError(f"input {name} holds values that {array.dtype} can't")
    return array


def _metric_runs(attrs: dict[str, Any], inputs: Outputs) -> dict[str, Callable[[], Outputs]]:
    _check_keys("attribute", attrs, ("metric",), ("eps",))
    _check_keys("input", inputs, ("reference", "result"), ())
    metric = error_metric(attrs["metric"], **{key: value for key, value in attrs.items() if key == "eps"})
    return {"the metric gives": lambda: {"out": np.asarray(metric(inputs["reference"], inputs["result"]))}}


def _layer_runs(op: str, attrs: dict[str, Any], inputs: Outputs, dtype: np.dtype) -> dict[str, Callable[[], Outputs]]:
    make: Any = CATALOGUE[op]
    fields = inspect.signature(make).parameters
    if not any(field.kind is field.VAR_KEYWORD for field in fields.values()):
        _check_keys(f"attribute of {op}:", attrs, (), tuple(fields))
    # Weights and statistics may stand among the attributes or the inputs.
    arrays = {name for name, field in fields.items() if "ndarray" in str(field.annotation)}
    held = {name: _input(name, value, dtype) for name, value in attrs.items() if name in arrays and value is not None}
    held |= {name: array for name, array in inputs.items() if name in arrays}
    passed = {name: array for name, array in inputs.items() if name not in arrays}
    if "data_shape" in passed:
        passed["data"] = _of_shape(passed.pop("data_shape"), dtype)
    layer = make(**attrs | held)
    thresholds = {name: attrs.get(name, fields[name].default) for name in _SCORE_THRESHOLDS if name in fields}
    rounded = {name: float(dtype.type(value)) for name, value in thresholds.items()}
    reference = make(**attrs | held | rounded).independent_reference().astype(np.float64)
    names = layer.output_names() if hasattr(layer, "output_names") else ("out",)

    def run(form: Any, operands: Outputs) -> Outputs:
        returned = form(**operands)
        return dict(zip(names, map(np.asarray, returned if isinstance(returned, tuple) else [returned]), strict=True))

    widened = {name: as_type(array, np.float64) for name, array in passed.items()}
    return {"the reference gives": lambda: run(reference, widened), "the kernels give": lambda: run(layer, passed)}


def _of_shape(shape: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if shape.shape != (4,) or shape.min() < 0:
        raise UsageError(f"data_shape must be four sizes, [N, C, H, W]; got {shape.tolist()}")
    return np.zeros((1, 1, *shape[2:]), dtype)


def _check(pair: _StoredPair) -> Outcome:
    found, problems = {}, []
    try:
        for source, run in pair.runs.items():
            try:
                with np.errstate(all="ignore"):
                    found[source] = _as_stored(run(), pair.expected)
            except (KernelError, IncompleteError) as error:
                problems.append(f"{source} no answer: {error}")
    except (UsageError, MemoryError) as error:
        raise UsageError(f"{pair.file}, {pair.name}: {error}") from None
    # The last run is in the pair's own types, and stored digits stand for a value of those.
    dtypes = {name: output.dtype for outputs in found.values() for name, output in outputs.items()}
    for source, outputs in found.items():
        problems += filter(None, (_mismatch(pair, name, source, got, dtypes[name]) for name, got in outputs.items()))
    return Outcome(pair.file, pair.name, tuple(problems))


def _as_stored(outputs: Outputs, expected: Outputs) -> Outputs:
    """The outputs that the pair stores, under its names."""
    if set(expected) == _SAMPLED and (out := outputs.get("out")) is not None and out.ndim == 3 and len(out):
        rows = expected["rows"]
        if rows.dtype.kind != "i" or not np.all((rows >= 0) & (rows < out.shape[1])):
            raise UsageError(f"rows must be integers in [0, {out.shape[1]}), since the output is {out.shape}")
        return {"shape": np.array(out.shape), "out_rows": out[0, rows]}
    _check_keys("output", expected, (), tuple(outputs))
    return {name: outputs[name] for name in expected}


def _mismatch(pair: _StoredPair, name: str, source: str, got: np.ndarray, dtype: np.dtype) -> str:
    stored = pair.expected[name]
    if got.shape != stored.shape and not (got.size == stored.size == 0):  # nested lists lose an empty array's shape
        return f"{name}: {source} shape {got.shape}, but the pair stores {stored.shape}"
    stored = stored.reshape(got.shape)
    limit = declared(stored, dtype, pair.rtol, pair.atol)
    with np.errstate(all="ignore"):
        alike = got.astype(dtype) == stored.astype(dtype) if is_float(dtype) else False
        compared = compare(np.where(alike, stored, got), stored, limit)
    if compared.ok:
        return ""
    where = f"{name} differs in {(compared.ratios() > 1).sum()} of {counted(got.size, 'element')}"
    return f"{where}; {compared.worst_element('the pair stores', source).replace(': ', ' ', 1)}"
