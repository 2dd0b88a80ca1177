"""Layers of other frameworks. Importing this teaches `as_layer` about them, and loads none."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from notebook_harness.adapters.compile_check import check_compile
from notebook_harness.checks import CHECKS, Check
from notebook_harness.core import sweep, values
from notebook_harness.core.function import ADAPTERS, FUNCTION_ADAPTERS, Function, as_layer
from notebook_harness.core.layer import Layer
from notebook_harness.core.runner import Runner
from notebook_harness.core.spec import Spec, UnderAutocast
from notebook_harness.cuda import session
from notebook_harness.errors import UsageError
from notebook_harness.judging.budget import METERS, check_fits


def from_torch(function: Callable[..., Any], device: Any = None) -> Layer:
    """A layer from a function over tensors, such as `MyFunction.apply`. Gradients come from autograd.

    Its tensors are put on `device`; by default where the spec's examples are, or else on the CPU.
    """
    try:
        from notebook_harness.adapters.torch import layer as adapter
    except ModuleNotFoundError as error:
        raise UsageError(f"from_torch needs PyTorch ({error}): pip install torch") from None
    return adapter.from_torch(function, device)


def from_jax(function: Callable[..., Any]) -> Layer:
    """A layer from a function over JAX arrays. Gradients come from `jax.vjp`."""
    try:
        from notebook_harness.adapters.jax import JaxFunction
    except ModuleNotFoundError as error:
        raise UsageError(f"from_jax needs JAX ({error}): pip install jax") from None
    if isinstance(function, type) or not callable(function):
        raise UsageError(f"from_jax takes a function over JAX arrays; got {function!r}")
    return JaxFunction(function)


def recognised(spec: Spec) -> Spec:
    """With what only a call can show: that a plain function is written in JAX, or that autocast is at work."""
    changes: dict[str, Any] = {}
    subject, case = spec.subject, sweep.plainest(spec)
    check_fits(spec, [case])
    if "jax" in sys.modules:
        from notebook_harness.adapters.jax import is_written_in_jax

        arrays = values.draw_inputs(spec, case).values()
        for role, thing in (("layer", spec.layer), ("reference", spec.reference)):
            if thing is not None and type(as_layer(thing)) is Function and not isinstance(thing, Layer):
                weights = {} if role == "layer" else subject.named_weights()
                inputs, keywords = spec.call(arrays)
                keywords |= {name.replace(".", "_"): weight for name, weight in weights.items()}
                with session.using(log=[]):  # the checks report on its launches
                    changes |= {role: from_jax(thing)} if is_written_in_jax(thing, inputs, keywords) else {}
    if spec.precision is None and subject.under_autocast("bfloat16") is not None:
        runner = Runner(values.layer_for(spec, case), spec, case.seed)
        found = runner.ask("autocast_type", values.draw_inputs(spec, case))
        if found and not all(dtype == found for dtype in spec.tested_dtypes):
            changes["precision"] = UnderAutocast(found)
    return replace(spec, **changes) if changes else spec


def _jax_work() -> AbstractContextManager[list[int]]:
    adapter = sys.modules.get(f"{__name__}.jax")
    return adapter.counting() if adapter else nullcontext([])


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
METERS.extend((_torch_work, _jax_work))
