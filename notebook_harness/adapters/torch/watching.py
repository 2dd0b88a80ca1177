"""Watches torch's operators during a call, for what its results don't show."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from notebook_harness.adapters.torch.tensors import tensors_by_path, tensors_in
from notebook_harness.core.layer import Overflow
from notebook_harness.numerics.floats import FLOAT_TYPES

_TORCH, _OURS = Path(torch.__file__).parent, Path(__file__).parents[2]
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "convolution")


class CallWatch(TorchFunctionMode):
    """Tells `seen` of each use of torch: the name of autocast's dtype if it computed in that, and its operands."""

    def __init__(self, seen: Callable[[str | None, list[torch.Tensor]], object]) -> None:
        super().__init__()
        self._seen = seen

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        results = [y for _, y in tensors_by_path(result)]
        cast = (str(y.dtype).removeprefix("torch.") for y in results if _is_autocast(y))
        self._seen(next(cast, None), [x for _, x in tensors_by_path((args, kwargs))] if results else [])
        return result


def _is_autocast(result: torch.Tensor) -> bool:
    device = result.device.type
    is_on = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    return is_on and result.dtype == torch.get_autocast_dtype(device)


class TypeWatch(TorchFunctionMode):
    """Collects the names of the float types that torch computes in."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        self.seen |= {str(y.dtype).removeprefix("torch.") for _, y in tensors_by_path(result)} & set(FLOAT_TYPES)
        return result


class OverflowWatch(TorchDispatchMode):
    """Finds the first operator that makes NaN or infinity out of finite operands."""

    first: Overflow | None = None
    #: Whether a function of `torch.nn.functional` is running. One that is written in C++ has no frame to show that.
    in_a_stock_function = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Else torch would import its compiler, which takes longer than a validation."""
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, operands = operator.__name__.partition(".")[0].rstrip("_"), tensors_in(args)
        # An operator that is told an infinity, as masked_fill is, or that only allocates, makes none.
        watched = self.first is None and operands and "empty" not in name and all(map(_is_finite, (*operands, *args)))
        result = operator(*args, **(kwargs or {}))
        if watched and not all(map(_is_finite, tensors_in(result))):
            is_product = (name in _PRODUCTS or (name == "mul" and len(operands) > 1)) and not _are_equal(operands)
            is_stock = (self.in_a_stock_function and name not in _PRODUCTS) or _in_a_stock_module(sys._getframe(1))
            self.first = Overflow(name, is_product, is_stock)
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _StockFunctions(self), self:
            yield


class _StockFunctions(TorchFunctionMode):
    def __init__(self, watch: OverflowWatch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._watch.in_a_stock_function = getattr(torch.nn.functional, getattr(function, "__name__", ""), 0) is function
        try:
            return function(*args, **(kwargs or {}))
        finally:
            self._watch.in_a_stock_function = False


def _are_equal(operands: list[torch.Tensor]) -> bool:
    """Then their product is a square, however it is spelt."""
    return len(operands) == 2 and torch.equal(*(x.flatten() for x in operands))


def _is_finite(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        is_plain = value.is_floating_point() and value.layout == torch.strided and not value.is_nested
        return not is_plain or bool(value.float().isfinite().all())
    return not isinstance(value, float) or abs(value) < float("inf")


def _in_a_stock_module(frame: FrameType | None) -> bool:
    """Whether `torch.nn` itself called the operator, with none of the user's code in between."""
    while frame and any(map((file := Path(frame.f_code.co_filename)).is_relative_to, (_TORCH, _OURS))):
        if file.is_relative_to(_TORCH / "nn") and file.name != "module.py":
            return True
        frame = frame.f_back
    return False
