"""Whether a torch layer's exception is a deliberate check of its arguments."""

import functools
import itertools
import linecache
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType

import torch

from notebook_harness.core.layer import Refusal
from notebook_harness.core.runner import is_raised_by_hand

_TORCH = Path(torch.__file__).parent
_LIBRARIES = (_TORCH, Path(__file__).parents[2], Path(functools.__file__))
#: Operators of other namespaces are the user's own.
_STOCK_NAMESPACES = ("aten", "prim", "prims", "quantized")


def refusal(error: BaseException) -> Refusal:
    frames = [entry.tb_frame for entry in _entries(error.__traceback__)]
    files = [Path(frame.f_code.co_filename) for frame in frames]
    if not frames or type(error).__module__.startswith("notebook_harness"):
        return Refusal.NONE
    *_, trace = _entries(error.__traceback__)
    explicit = isinstance(error, AssertionError | NotImplementedError | torch.linalg.LinAlgError) or (
        type(error) is ValueError and is_raised_by_hand(error)
    )
    if all(any(map(file.is_relative_to, _LIBRARIES)) for file in files):
        return Refusal.DELIBERATE
    if files[-1].is_relative_to(_TORCH / "nn"):
        # A table refuses an index with an IndexError. Elsewhere that is a wrong `dim`, which no size explains.
        is_of_a_size = isinstance(error, RuntimeError | ValueError) or frames[-1].f_code.co_name.startswith("embedding")
        return Refusal.DELIBERATE if explicit else Refusal.BY_A_PART if is_of_a_size else Refusal.NONE
    checked = isinstance(error, RuntimeError | ValueError) and _is_own_check(trace)
    return Refusal.DELIBERATE if explicit or checked else Refusal.NONE


def _entries(trace: TracebackType | None) -> Iterator[TracebackType]:
    while trace:
        yield trace
        trace = trace.tb_next


def _is_own_check(trace: TracebackType) -> bool:
    """`torch._check`, or TORCH_CHECK in an extension, which raises as a stock operator does: so see who was called."""
    if Path((frame := trace.tb_frame).f_code.co_filename).is_relative_to(_TORCH):
        operator = frame.f_locals.get("self")
        name = getattr(operator, "_qualified_op_name", None) or getattr(operator, "_name", "aten")
        return frame.f_code.co_name.startswith("_check") or str(name).partition("::")[0] not in _STOCK_NAMESPACES
    callee = _callee(trace)
    bound_by_pybind = type(getattr(callee, "__self__", None)).__name__.startswith(("PyCapsule", "pybind11"))
    return bound_by_pybind and not str(getattr(callee, "__module__", "")).startswith("torch.")


def _callee(trace: TracebackType) -> object:
    """What the frame was calling, if its source spells that as a dotted name."""
    frame = trace.tb_frame
    line, _, start, _ = next(itertools.islice(frame.f_code.co_positions(), trace.tb_lasti // 2, None))
    text = linecache.getline(frame.f_code.co_filename, line or 0).encode()[start or 0 :].decode(errors="replace")
    first, *attributes = text.partition("(")[0].strip().split(".")
    found = {**frame.f_globals, **frame.f_locals}.get(first)
    return functools.reduce(lambda owner, name: getattr(owner, name, None), attributes, found)
