"""Layers of other frameworks. Importing this teaches `as_layer` about them, and loads none."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from notebook_harness.adapters.compile_check import check_compile
from notebook_harness.checks import CHECKS, Check
from notebook_harness.core.function import ADAPTERS, FUNCTION_ADAPTERS
from notebook_harness.core.layer import Layer
from notebook_harness.errors import UsageError
from notebook_harness.judging.budget import METERS


def from_torch(function: Callable[..., Any], device: Any = None) -> Layer:
    """A layer from a function over tensors, such as `MyFunction.apply`. Gradients come from autograd.

    Its tensors are put on `device`; by default where the spec's examples are, or else on the CPU.
    """
    try:
        from notebook_harness.adapters.torch import layer as adapter
    except ModuleNotFoundError as error:
        raise UsageError(f"from_torch needs PyTorch ({error}): pip install torch") from None
    return adapter.from_torch(function, device)


def _torch_layer(thing: Any) -> Layer | None:
    torch = sys.modules.get("torch")  # nobody can hold a module without having imported torch
    if torch is None or not callable(thing):
        return None
    owner = getattr(thing, "__self__", None)
    is_apply = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    is_forward = isinstance(owner, torch.nn.Module) and thing == owner.forward
    is_torchs_own = str(getattr(thing, "__module__", "")).partition(".")[0] == "torch"
    return from_torch(thing) if isinstance(thing, torch.nn.Module) or is_forward or is_apply or is_torchs_own else None


def _torch_work() -> AbstractContextManager[list[int]]:
    if "torch" not in sys.modules:
        return nullcontext([])
    from notebook_harness.adapters.torch.work import counting

    return counting()


CHECKS["compile"] = Check("compile", "Compilation", check_compile, on_request=True)
ADAPTERS.append(_torch_layer)
FUNCTION_ADAPTERS.append(lambda function: from_torch(function) if "torch" in sys.modules else None)
METERS.append(_torch_work)
