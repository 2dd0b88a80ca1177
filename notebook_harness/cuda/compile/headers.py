"""What stands in for the headers that NVRTC lacks or can't compile."""

import functools
import json
import os
import re
from collections.abc import Iterable

from notebook_harness.cuda.compile.nvrtc import PRELUDE, include_folders

#: Headers that hold nothing for device code, or nothing that NVRTC and the prelude don't supply.
_HOST_HEADER = re.compile(
    r"""[a-z_]+  # the C++ library's have no extension
    | (assert|complex|ctype|errno|fcntl|fenv|float|getopt|inttypes|limits|locale|malloc|math|memory|mpi|omp|pthread
       |signal|std[a-z]+|strings?|time|unistd|windows|dirent|Python
       |cuda|cuda_runtime(_api)?|cuda_profiler_api|device_functions|device_launch_parameters|nvrtc|nvml|nccl|npp\w*
       |cublas\w*|cudnn\w*|cufft\w*|curand|cusolver\w*|cusparse\w*|nvToolsExt\w*|helper_(cuda|functions|string|timer))\.h
    | (sys|bits|arpa|nvtx3|pybind11|gtest|opencv2|cub/device)/.*
    | thrust/(?!(complex|functional|pair|tuple)\.h).*""",
    re.VERBOSE,
)
_TORCH_HEADER = re.compile(r"(torch|ATen|c10|THC)/.*")
_USES_STD = re.compile(r"(?<!::)\bstd\s*::\s*\w|using\s+namespace\s+std\b")
_USES_TORCH = re.compile(r"\b(torch|at|c10)\s*::|\bC10_|\bCUDA_KERNEL_|\bgpuAtomic|half|bfloat16")
#: Under NVRTC alone, these make `int64_t` a `long long`.
_DEFINE_INT64 = ("cuda/std/cstdint", "cuda_pipeline_helpers.h", "cuda_awbarrier_helpers.h")
_INT64 = re.compile(r"^((?:typedef|using u?int64_t\s*=) (?:un)?signed )long long(?=( uint64_t)?;)", re.MULTILINE)


def is_standard(name: str) -> bool:
    """Whether the toolkit has this header, or we stand in for it."""
    stands_in = _HOST_HEADER.fullmatch(name) or _TORCH_HEADER.fullmatch(name)
    return bool(stands_in) or (name[:1] not in "./" and any(os.path.isfile(f / name) for f in include_folders()))  # noqa: PTH113


def _own(name: str) -> str:
    return f'#include "{PRELUDE.with_name(name)}"\n'


@functools.cache
def _with_the_hosts_int64() -> dict[str, str]:
    paths = {name: folder / name for name in _DEFINE_INT64 for folder in include_folders() if (folder / name).is_file()}
    return {
        name: f"#line 1 {json.dumps(str(path), ensure_ascii=False)}\n"
        + _INT64.sub(r"\1NH_INT64", path.read_text(encoding="utf-8"))
        for name, path in paths.items()
    }


def substitutes(included: Iterable[str], device_code: str) -> dict[str, str]:
    """The text for each of these names that needs one. Each takes time to compile, so only if the code may use it."""
    std = _own("nh_std.h") if _USES_STD.search(device_code) else ""
    found = dict(_with_the_hosts_int64())
    for name in included:
        if name == "cub/cub.cuh":
            found[name] = _own("nh_cub.h")
        elif _TORCH_HEADER.fullmatch(name):
            found[name] = std + (_own("nh_torch.h") if _USES_TORCH.search(device_code) else "")
        elif _HOST_HEADER.fullmatch(name):
            found[name] = std
    return found
