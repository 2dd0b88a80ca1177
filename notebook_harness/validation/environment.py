"""Where a validation ran."""

import contextlib
import platform
import sys
from importlib import metadata

from notebook_harness.cuda import gpu
from notebook_harness.cuda.session import LaunchRecord

EMULATOR = "PTX emulator on the CPU"


def device_used(launches: list[LaunchRecord]) -> str:
    if any(launch.device == "cuda" for launch in launches):
        return gpu.name()
    return EMULATOR if launches else ""


def versions(with_cuda: bool) -> dict[str, str]:
    """Of what took part."""
    packages = ["notebook-harness", "numpy", *(name for name in ("torch", "pycuda") if name in sys.modules)]
    found = {"python": platform.python_version()}
    for package in packages + ["nvidia-cuda-nvrtc", "llvmlite"] * with_cuda:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
