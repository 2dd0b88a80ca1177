"""Counts the work of torch's operators, for the budget on a sweep."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from notebook_harness.adapters.torch.tensors import tensors_in

#: Calling any operator costs as much as touching this many elements, and one element as much as this many products.
_CALL, _PRODUCTS = 2000, 16
#: Passes that fused attention makes over its scores, and the heads assumed where its arguments don't show them.
_SCORE_PASSES, _HEADS = 8, 2


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.work: list[int] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Else torch would import its compiler, which takes longer than a validation."""
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        written = 0 if getattr(operator, "is_view", False) else sum(_size(y) for y in _dense(result))
        self.work.append(_CALL + written + _hidden_work(operator.__name__, _dense(args), written))
        return result


def _dense(nest: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(nest) if not tensor.is_nested]


def _size(tensor: torch.Tensor) -> int:
    return math.prod(tensor.shape)


def _hidden_work(name: str, operands: list[torch.Tensor], written: int) -> int:
    """What a fused operator does that its outputs don't show."""
    if len(operands) < 2 or min(operands[0].ndim, operands[-1].ndim) == 0:
        return 0
    if "attention" in name or "transformer" in name:
        queries = operands[0]
        keys = operands[1] if operands[1].ndim == queries.ndim else queries
        heads = _HEADS if queries.ndim < 4 else 1
        return _SCORE_PASSES * heads * math.prod(queries.shape[:-1]) * keys.shape[max(keys.ndim - 2, 0)]
    if "conv" in name:
        return written * math.prod(operands[1].shape[1:]) // _PRODUCTS
    if name.partition(".")[0].endswith("mm"):
        return written * operands[-2].shape[-1] // _PRODUCTS
    return 0


@contextlib.contextmanager
def counting() -> Iterator[list[int]]:
    with _Counter() as counter:
        yield counter.work
