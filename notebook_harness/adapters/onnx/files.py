"""Reads an ONNX file, and finds inputs for it: from an .npz file, a dictionary, or drawn."""

import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from notebook_harness.errors import UsageError, unknown
from notebook_harness.numerics.floats import is_float

_BATCH_NAME = re.compile(r".*batch.*|n|b|bs", re.IGNORECASE)
_TIME_NAME = re.compile(r".*(seq|len|time|frame|token).*", re.IGNORECASE)
#: Sizes to try for the batch, and for the other symbolic axes: all different first, then as vision models need them.
_BATCH_SIZES = (3, 2, 1)
_OTHER_SIZES = ((7, 5, 11, 6, 13), (32,), (224,))


def load(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """With its external data."""
    path = Path(path)
    if not path.is_file():
        raise unknown("file", str(path), sorted(str(sibling) for sibling in path.parent.glob("*.onnx")))
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        with path.open("rb") as file:
            pointer = file.read(64).startswith(b"version https://git-lfs")
        cause = "It is a Git LFS pointer: run git lfs pull." if pointer else "Export or download it again."
        raise UsageError(f"{path} ({path.stat().st_size:,} bytes) is truncated, or is not an ONNX model. {cause}")
    stored = [t for t in model.graph.initializer if onnx.external_data_helper.uses_external_data(t)]
    for location in {entry.value for tensor in stored for entry in tensor.external_data if entry.key == "location"}:
        if not (path.parent / location).exists():
            raise UsageError(f"{path} keeps weights in {location}, which is missing. Put that file in {path.parent}/.")
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
        for tensor in stored:
            onnx.numpy_helper.to_array(tensor)
    except (onnx.checker.ValidationError, ValueError, OSError) as error:
        advice = "Copy the whole data file, as a plain file, into the model's folder."
        raise UsageError(f"the external data of {path} can't be read: {error}\n{advice}") from None
    return model


def graph_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Old exporters list the weights among the inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def declared_shape(value: onnx.ValueInfoProto) -> tuple[int | str, ...] | None:
    """An axis that is free but has no name goes by its position."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    dims = value.type.tensor_type.shape.dim
    return tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param or f"axis {n}" for n, dim in enumerate(dims))


def _declared_type(value: onnx.ValueInfoProto) -> np.dtype:
    kind = value.type.tensor_type.elem_type
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(kind) if kind else object)
    if dtype.kind not in "fiub":
        raise UsageError(f"input {value.name!r} is not a float, integer or boolean tensor, and only those can be fed")
    return dtype


def batch_symbol(model: onnx.ModelProto) -> str | None:
    """The symbolic axis that is named like a batch, or else the one that the first input starts with."""
    shapes = [declared_shape(value) or () for value in graph_inputs(model)]
    named = [size for shape in shapes for size in shape if isinstance(size, str) and _BATCH_NAME.fullmatch(size)]
    leading = [s for shape in shapes[:1] for s in shape[:1] if isinstance(s, str) and not _TIME_NAME.fullmatch(s)]
    return next(iter(sorted(named, key=lambda name: "batch" not in name.lower()) + leading), None)


def given_inputs(model: onnx.ModelProto, given: Any) -> dict[str, np.ndarray]:
    """From the path of an .npz file, a dictionary by name, or a list in the model's order."""
    declared = {value.name: value for value in graph_inputs(model)}
    wanted = ", ".join(f"{name} {list(declared_shape(value) or ())}" for name, value in declared.items())
    given = _read_npz(Path(given)) if isinstance(given, str | os.PathLike) else given
    if not isinstance(given, Mapping):
        listed = given if isinstance(given, list | tuple) else [given]
        given = {f"arr_{number}": array for number, array in enumerate(listed)}
    if list(given) == [f"arr_{number}" for number in range(len(declared))]:  # as np.savez names unnamed arrays
        given = dict(zip(declared, given.values(), strict=True))
    for name in given:
        if name not in declared:
            raise unknown("input", name, declared)
    if missing := [name for name in declared if name not in given]:
        raise UsageError(f"the inputs lack {', '.join(missing)}. The model takes: {wanted}.")
    sizes: dict[str, int] = {}
    return {name: _fitted(value, np.asarray(given[name]), sizes) for name, value in declared.items()}


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise unknown("file", str(path), sorted(str(sibling) for sibling in path.parent.glob("*.npz")))
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is not an .npz file of numbers ({error}). Write it with np.savez.") from None


def _fitted(value: onnx.ValueInfoProto, array: np.ndarray, sizes: dict[str, int]) -> np.ndarray:
    dtype, shape = _declared_type(value), declared_shape(value)
    if shape is not None:
        named = [(s, n) for s, n in zip(shape, array.shape, strict=False) if isinstance(s, str) and "axis " not in s]
        fixed = all(isinstance(size, str) or size == n for size, n in zip(shape, array.shape, strict=False))
        if len(shape) != array.ndim or not fixed:
            raise UsageError(f"input {value.name!r} has shape {list(array.shape)}, but the model takes {list(shape)}")
        for name, size in named:
            if sizes.setdefault(name, size) != size:
                raise UsageError(f"input {value.name!r} has {name}={size}, but elsewhere it is {sizes[name]}")
    if array.dtype.kind not in "fiub" or not (is_float(dtype) or np.array_equal(array.astype(dtype), array)):
        raise UsageError(f"input {value.name!r} holds {array.dtype} values, but the model takes {dtype}")
    return np.array(array, dtype, order="C")


def drawn_inputs(model: onnx.ModelProto, seed: int) -> Iterator[dict[str, np.ndarray]]:
    """Sets of inputs to try in turn, since a model's symbolic axes may have rules that it doesn't state."""
    shapes = {}
    for value in graph_inputs(model):
        if (shape := declared_shape(value)) is None:
            raise UsageError(f"input {value.name!r} declares no shape: give example inputs with --inputs FILE.npz")
        shapes[value.name] = shape
    batch = batch_symbol(model)
    others = list(dict.fromkeys(s for shape in shapes.values() for s in shape if isinstance(s, str) and s != batch))
    for size in _BATCH_SIZES if batch else (0,):
        for pool in _OTHER_SIZES if others else _OTHER_SIZES[:1]:
            sizes = {name: pool[number % len(pool)] for number, name in enumerate(others)} | {batch or "": size}
            rng = np.random.default_rng(seed)
            yield {
                value.name: _draw(model, value, tuple(sizes.get(str(s)) or int(s) for s in shapes[value.name]), rng)
                for value in graph_inputs(model)
            }


def _draw(
    model: onnx.ModelProto, value: onnx.ValueInfoProto, shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    dtype = _declared_type(value)
    if "mask" in value.name.lower():
        mask = np.ones(shape, dtype)
        if len(shape) > 1 and shape[-1] > 2:
            mask[-1, ..., -2:] = 0  # one sample is padded
        return mask
    if is_float(dtype):
        return np.array(rng.standard_normal(shape), dtype)
    return np.array(rng.integers(0, _table_length(model, value.name), shape), dtype)


def _table_length(model: onnx.ModelProto, name: str) -> int:
    """How many rows the embedding has that an integer input indexes; 2 if it indexes none."""
    tables = {tensor.name: tensor.dims[0] for tensor in model.graph.initializer if tensor.dims}
    aliases, lengths = {name}, []
    for node in model.graph.node:
        if node.op_type in ("Cast", "Reshape", "Identity", "Unsqueeze", "Squeeze") and node.input[0] in aliases:
            aliases.add(node.output[0])
        along_rows = not any(attribute.i for attribute in node.attribute)
        if node.op_type == "Gather" and along_rows and node.input[1] in aliases and node.input[0] in tables:
            lengths.append(tables[node.input[0]])
    return min(lengths, default=2)
