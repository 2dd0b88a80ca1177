"""Records the calls that a torch model makes to its sub-modules, so that each can be made again on its own."""

import contextlib
import copy
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from notebook_harness.adapters.torch import quirks
from notebook_harness.adapters.torch.modules import duplicate
from notebook_harness.adapters.torch.tensors import tensors_by_path, tensors_in, to_array
from notebook_harness.adapters.torch.watching import CallWatch
from notebook_harness.core import randomness
from notebook_harness.core.inputs import as_array
from notebook_harness.core.layer import Traced

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_JUDGED = (*_FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _is_judged(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _JUDGED and tensor.layout == torch.strided and not tensor.is_nested


@dataclass(frozen=True, eq=False)
class Arguments:
    """Positional and keyword arguments of any kind. Their tensors are the inputs, and the rest are settings."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: Objects that are passed on as they are, such as the model's own modules.
    shared: Sequence[Any] = ()

    @functools.cached_property
    def by_name(self) -> dict[str, torch.Tensor]:
        """By position or keyword, as in "0" or "rope.1". A tensor that is passed twice, as in attention(x, x, x), is
        one input."""
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for path, tensor in tensors_by_path({**dict(enumerate(self.args)), **self.kwargs}):
            if _is_judged(tensor):
                found.setdefault(id(tensor), (".".join(map(str, path)), tensor))
        return dict(found.values())

    @property
    def tensors(self) -> list[torch.Tensor]:
        return list(self.by_name.values())

    @property
    def settings(self) -> list[Any]:
        return [value for value in (*self.args, *self.kwargs.values()) if isinstance(value, int | float | torch.Size)]

    @functools.cached_property
    def hides_tensors(self) -> bool:
        """Whether an object among them, such as a cache, holds tensors that aren't inputs."""
        memo: dict[int, Any] = {id(thing): None for thing in (*self.shared, *self.tensors)}
        copy.deepcopy((self.args, self.kwargs), memo)
        return any(isinstance(copied, torch.Tensor) and copied.numel() for copied in memo.values())

    def holding(self, tensors: Sequence[torch.Tensor]) -> "Arguments":
        """A copy with other tensors, which shares nothing that a call could change."""
        memo = {id(thing): thing for thing in self.shared}
        memo |= {id(old): new for old, new in zip(self.tensors, tensors, strict=True)}
        args, kwargs = copy.deepcopy((self.args, self.kwargs), memo)
        return Arguments(args, kwargs, self.shared)

    def passed_to(self, module: Callable[..., Any]) -> Any:
        fresh = self.holding([tensor.clone() for tensor in self.tensors])
        return module(*fresh.args, **fresh.kwargs)


@dataclass(eq=False)
class Call:
    """One call of one module. The model's own has an empty path."""

    path: str
    #: Counts this module's calls, from 1.
    number: int
    parent: "Call | None"
    #: None if they could not be copied.
    arguments: Arguments | None
    outputs: list[torch.Tensor] = field(default_factory=list)
    children: list["Call"] = field(default_factory=list)
    #: Where each output lies in what the module returned.
    output_paths: list[tuple[Any, ...]] = field(default_factory=list)
    seconds: float = 0.0
    finished: bool = False
    #: Whether its own code, and not just its parts', used torch. Only a `watched` recording knows.
    uses_torch: bool = False
    #: The dtypes in which autocast made it compute. Again, only if `watched`.
    autocast_types: set[str] = field(default_factory=set)
    #: The weights that its own code computed with, by their names in the model. Again, only if `watched`.
    weights_used: set[str] = field(default_factory=set)
    #: For the model's own call: the dtype of each weight once it has returned.
    weight_types: dict[str, torch.dtype] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.path} (call {self.number})" if self.number > 1 else self.path

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    @property
    def inputs(self) -> tuple[np.ndarray, ...]:
        return tuple(map(as_array, self.arguments.tensors)) if self.arguments else ()

    def starts_a_nan(self, root: "Call") -> bool:
        """A NaN inside a model may be masked later. One that reaches the output is blamed on where it began."""

        def has_nan(tensors: list[torch.Tensor]) -> bool:
            return any(x.isnan().any() for x in tensors)

        given = self.arguments.tensors if self.arguments else []
        return has_nan(root.outputs) and has_nan(self.outputs) and not has_nan(given)

    def family(self) -> Iterator["Call"]:
        """This call, then all within it."""
        yield self
        for child in self.children:
            yield from child.family()

    def traced(self) -> Iterator[Traced]:
        """The same calls, in the order in which they returned."""
        for child in self.children:
            yield from child.traced()
        inputs = self.arguments.tensors if self.arguments else ()
        yield Traced(self.name, tuple(map(to_array, inputs)), tuple(map(to_array, self.outputs)))


class RecordingError(Exception):
    """The model raised. `call` is the deepest one that was under way, and `__cause__` the exception."""

    def __init__(self, call: Call) -> None:
        super().__init__(call.name)
        self.call = call


class _Recorder:
    def __init__(self, model: torch.nn.Module, deepest: float) -> None:
        self.modules, self.deepest = list(model.modules()), deepest
        self._weights = {id(weight): name for name, weight in model.named_parameters()}
        self.calls: list[Call] = []
        self.open: list[tuple[Call, float]] = []
        self._counts: Counter[str] = Counter()
        self._copies: dict[int, torch.Tensor] = {}
        self._overhead = 0.0

    def _snapshot(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor passes through many levels of a model, and is stored once unless it changes on the way."""
        old = self._copies.get(id(tensor))
        if old is None or (old.dtype, old.device) != (tensor.dtype, tensor.device) or not torch.equal(old, tensor):
            old = self._copies[id(tensor)] = tensor.detach().clone()
        return old

    def enter(self, path: str, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        start, live = time.perf_counter(), Arguments(args, kwargs, self.modules)
        self._counts[path] += 1
        call = Call(path, self._counts[path], self.open[-1][0] if self.open else None, None)
        if len(self.open) <= self.deepest:
            with contextlib.suppress(TypeError, RuntimeError, copy.Error):
                call.arguments = live.holding([self._snapshot(tensor) for tensor in live.tensors])
        (call.parent.children if call.parent else self.calls).append(call)
        now = time.perf_counter()
        self._overhead += now - start
        self.open.append((call, now - self._overhead))

    def saw_a_use_of_torch(self, autocast_type: str | None, operands: list[torch.Tensor]) -> None:
        for call, _ in self.open[-1:]:
            call.uses_torch = True
            call.weights_used |= {self._weights[id(x)] for x in operands if id(x) in self._weights}
        for call, _ in self.open if autocast_type else ():
            call.autocast_types.add(str(autocast_type))

    def leave(self, path: str, module: torch.nn.Module, args: Any, outputs: Any) -> None:
        start = time.perf_counter()
        while self.open[-1][0].path != path:  # a part raised, and its caller went on
            self.open.pop()
        call, began = self.open.pop()
        call.seconds, call.finished = start - self._overhead - began, True
        if len(self.open) <= self.deepest:
            dense = [y.to_padded_tensor(0.0) if y.is_nested else y.to_dense() for y in tensors_in(outputs)]
            call.outputs = [self._snapshot(y) for y in dense]
            call.output_paths = [path or (0,) for path, _ in tensors_by_path(outputs)]
        self._overhead += time.perf_counter() - start


def record(
    model: torch.nn.Module,
    run: Callable[[torch.nn.Module], object],
    seed: int = 0,
    deepest: float = np.inf,
    watched: bool = False,
) -> Call:
    """The tree of calls that `run` makes on a copy of the model."""
    twin = duplicate(model, {})
    quirks.neutralise(twin, quirks.ALWAYS, model.training)
    return record_in_place(twin, run, seed, deepest, watched)


def record_in_place(
    twin: torch.nn.Module,
    run: Callable[[torch.nn.Module], object],
    seed: int = 0,
    deepest: float = np.inf,
    watched: bool = False,
) -> Call:
    """For a model that is a copy already."""
    recorder, hooks = _Recorder(twin, deepest), contextlib.ExitStack()
    for path, module in twin.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
            enter, leave = functools.partial(recorder.enter, path), functools.partial(recorder.leave, path)
            hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave))
    watch = CallWatch(recorder.saw_a_use_of_torch) if watched else contextlib.nullcontext()
    with hooks, randomness.preserved(), torch.no_grad(), watch:
        randomness.seed_globals(seed)
        try:
            run(twin)
        except Exception as error:
            raise RecordingError(recorder.open[-1][0] if recorder.open else Call("", 1, None, None)) from error
    for call in recorder.calls[0].family() if recorder.calls else ():
        call.children = [child for child in call.children if child.finished]
    root = recorder.calls[0] if recorder.calls else Call("", 1, None, None)
    root.weight_types = {name: weight.dtype for name, weight in twin.named_parameters()}
    return root


def as_it_ran(model: torch.nn.Module, root: Call) -> torch.nn.Module:
    """A forward pass may widen a part, as a router does its classifier to float32. That part is then called so."""
    weights = {name: weight for name, weight in model.named_parameters() if name in root.weight_types}
    cast = {
        id(w): w.detach().to(dtype) for n, w in weights.items() if (dtype := root.weight_types[n]).itemsize > w.itemsize
    }
    return duplicate(model, cast) if cast else model
