"""Triton compiles as it does for an A100, and its launches come to the emulator."""

import contextlib
import copy
import hashlib
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler.compiler import ASTSource
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import FileCacheManager
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from notebook_harness.cuda import session
from notebook_harness.cuda.compile import cache
from notebook_harness.cuda.patches import Patches
from notebook_harness.cuda.virtual import properties, streams

#: Triton keeps compiled kernels by device, so this number keeps ours apart from a real GPU's.
_DEVICE = 100
_FIELDS = properties.FIELDS
#: For each autotuned kernel, the choices that it has made here. A real GPU must make its own.
_choices: weakref.WeakKeyDictionary[Any, dict] = weakref.WeakKeyDictionary()


class _Utilities:
    def get_device_properties(self, device: int) -> dict[str, Any]:
        return {
            "max_shared_mem": properties.CAPACITY.shared,
            "max_num_regs": _FIELDS["regsPerBlock"],
            "multiprocessor_count": _FIELDS["multiProcessorCount"],
            "warpSize": properties.WARP_SIZE,
            "sm_clock_rate": properties.ATTRIBUTES["ClockRate"],
            "mem_clock_rate": properties.ATTRIBUTES["MemoryClockRate"],
            "mem_bus_width": _FIELDS["memoryBusWidth"],
        }

    def load_binary(self, name: str, ptx: bytes, shared: int, device: int) -> tuple[Any, ...]:
        from notebook_harness.cuda.virtual import triton_launches

        # Given a module, Triton would later unload it through whichever driver is active then.
        return None, triton_launches.loaded(name, ptx), properties.REGISTERS, 0, properties.MOST_THREADS


class _Driver:
    utils = _Utilities()

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        from notebook_harness.cuda.virtual import triton_launches

        return triton_launches.Launcher(source, metadata)

    def is_active(self) -> bool:
        return True

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", 80, properties.WARP_SIZE)

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        return properties.CAPABILITY

    def get_current_device(self) -> int:
        return _DEVICE

    def set_current_device(self, device: object) -> None:
        """There is only one."""

    def get_current_stream(self, device: object = None) -> int:
        return streams.torchs.stream

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        import torch

        return torch.cuda

    def get_benchmarker(self) -> Callable[..., Any]:
        return _run_once

    def get_empty_cache_for_benchmark(self) -> None:
        """The emulator has no cache to empty."""

    def clear_cache(self, cache: object) -> None:
        """Likewise."""


class _CacheEntry(FileCacheManager):
    """A kernel's files, which count towards the limit of our cache."""

    def get_group(self, filename: str) -> Any:
        with contextlib.suppress(OSError):
            os.utime(self.cache_dir)
        return super().get_group(filename)

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        path = str(super().put(data, filename, binary))
        with contextlib.suppress(OSError):
            cache.count_written(Path(path).stat().st_size)
        return path


def _run_once(call: Callable[[], object], quantiles: Any = None, **_: Any) -> Any:
    """The emulator's time ranks nothing, so all configurations tie, and the first is chosen."""
    call()
    return [1.0] * len(quantiles) if quantiles else 1.0


def install(patches: Patches) -> None:
    patches.set(triton.runtime.driver, "_active", _Driver())
    settings = vars(triton.knobs.cache)  # assigning to one would set its environment variable too
    for name, value in {"dir": str(cache.triton_folder()), "manager_class": _CacheEntry}.items():
        patches.callback(settings.update, {name: settings[name]} if name in settings else {})
        patches.callback(settings.pop, name, None)
        settings[name] = value
    patches.set(CUDABackend, "make_cubin", lambda backend, ptx, *_: ptx.encode())
    patches.set(CUDABackend, "hash", lambda backend: f"PTX for {backend.target.arch}")
    patches.set(ASTSource, "hash", _hashing_the_file(ASTSource.hash))
    patches.set(Autotuner, "run", _choosing(Autotuner.run))
    patches.set(JITFunction, "__init__", _waking_torch(JITFunction.__init__))


def _hashing_the_file(digest: Callable[[Any], str]) -> Callable[[Any], str]:
    """Or a copy of a kernel would get the original's PTX, and its findings the wrong file."""
    return lambda source: hashlib.sha256(f"{digest(source)} {source.fn.fn.__code__.co_filename}".encode()).hexdigest()


def _waking_torch(start: Callable[..., None]) -> Callable[..., None]:
    """A launcher asks `x.is_cuda` before its first launch. Torch and Triton define kernels that nobody may use."""

    def initialise(kernel: Any, function: Any, *arguments: Any, **options: Any) -> None:
        start(kernel, function, *arguments, **options)
        if str(function.__module__).partition(".")[0] not in ("torch", "triton") and "torch" in sys.modules:
            from notebook_harness.cuda.virtual import torch_device

            torch_device.wake()

    return initialise


def _choosing(run: Callable[..., Any]) -> Callable[..., Any]:
    def choose(tuner: Any, *arguments: Any, **options: Any) -> Any:
        now, twin = session.current(), copy.copy(tuner)
        twin.cache, twin.cache_results, twin.do_bench = _choices.setdefault(tuner, {}), False, _run_once
        try:
            is_validating = now.is_claimed and len(tuner.configs) > 1
            return _run_one(run, twin, now, arguments, options) if is_validating else run(twin, *arguments, **options)
        finally:
            tuner.best_config = getattr(twin, "best_config", None)

    return choose


def _run_one(run: Callable[..., Any], tuner: Any, now: session.Session, arguments: Any, options: Any) -> Any:
    """The session says which configuration, so that a verdict can cover each. One that can't run gives way."""
    tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
    configurations, log = list(tuner.prune_configs(options)), [] if now.log is None else now.log
    before = len(log)
    for step in range(len(configurations)):
        position = (now.configuration + step) % len(configurations)
        tuner.configs = [configurations[position]]
        try:
            return run(tuner, *arguments, **options)
        except (OutOfResources, CompileTimeAssertionFailure):
            if step == len(configurations) - 1:
                raise
        finally:
            for record in log[before:]:
                record.configurations = tuple(map(_described, configurations))
                record.configuration = now.configuration % len(configurations)
    return None


def _described(configuration: Any) -> str:
    settings = configuration.kwargs | {"num_warps": configuration.num_warps, "num_stages": configuration.num_stages}
    return ", ".join(f"{name}={value}" for name, value in settings.items())
