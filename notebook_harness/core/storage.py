"""A saved layer as bytes: JSON for its settings and safetensors for its arrays. Nothing is pickled."""

import json

import numpy as np
import safetensors.numpy

from notebook_harness.core.layer import Saved
from notebook_harness.errors import UsageError
from notebook_harness.numerics.floats import dtype_of

FORMAT_VERSION = 1


def dump(saved: Saved) -> tuple[str, bytes]:
    # safetensors' NumPy side has no bfloat16, so those arrays travel as their bits.
    as_bits = [name for name, array in saved.arrays.items() if array.dtype.name == "bfloat16"]
    arrays = {
        name: np.asarray(array.view(np.uint16) if name in as_bits else array, order="C")
        for name, array in saved.arrays.items()
    }
    header = {"version": FORMAT_VERSION, "settings": saved.settings, "bfloat16": as_bits}
    return json.dumps(header), safetensors.numpy.save(arrays)


def load(text: str, content: bytes) -> Saved:
    header = json.loads(text)
    if header["version"] > FORMAT_VERSION:
        raise UsageError(f"this layer was saved in format {header['version']}: upgrade notebook-harness to read it")
    arrays = {
        name: np.require(array, requirements=("A", "W")) for name, array in safetensors.numpy.load(content).items()
    }
    return Saved(
        header["settings"], arrays | {name: arrays[name].view(dtype_of("bfloat16")) for name in header["bfloat16"]}
    )


def round_trip(saved: Saved) -> Saved:
    """What loading it again would give. The arrays travel one at a time, so that only one is ever held as bytes."""
    arrays = {name: load(*dump(Saved({}, {name: array}))).arrays[name] for name, array in saved.arrays.items()}
    return Saved(load(*dump(Saved(saved.settings, {}))).settings, arrays)
