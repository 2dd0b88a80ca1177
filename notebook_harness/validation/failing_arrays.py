"""The arrays of a report's failures, for loading with NumPy."""

import io
import re

import numpy as np

from notebook_harness.core.result import Finding
from notebook_harness.core.summary import Summary

_KINDS_KEPT = 3


def failing_arrays(summary: Summary) -> bytes | None:
    """An .npz of the smallest case of each kind of failure, or None if there is none.

    Keys read "reference.input_0", "reference.got" and "reference.case"; a check's second kind is "reference_2".
    """
    arrays: dict[str, np.ndarray] = {}
    for result in summary.failures:
        smallest: dict[str, Finding] = {}
        for finding in sorted(result.findings, key=lambda f: (f.size, "got" not in f.arrays)):
            if finding.arrays and not finding.known:
                smallest.setdefault(finding.kind, finding)
        for number, finding in enumerate(list(smallest.values())[:_KINDS_KEPT], 1):
            prefix = f"{result.check}_{number}" if number > 1 else result.check
            texts = {"case": np.array(finding.case), "failure": np.array(finding.headline)}
            for name, array in {**finding.arrays, **texts}.items():
                # NumPy's format has no bfloat16, and float32 holds it exactly.
                plain = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
                arrays[f"{prefix}.{_key(name)}"] = plain
    if not arrays:
        return None
    np.savez_compressed(file := io.BytesIO(), **arrays)  # type: ignore[arg-type]
    return file.getvalue()


def _key(name: str) -> str:
    return re.sub(r"[^\w.]+", "_", name).strip("_")
