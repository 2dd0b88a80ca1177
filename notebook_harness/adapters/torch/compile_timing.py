"""What `torch.compile` costs and gains, and what it made of a function."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config

from notebook_harness.errors import IncompleteError, UsageError, unknown

_ROUNDS = 9
#: A round repeats a quick call for about this long, so that the clock's grain doesn't show.
_ROUND_SECONDS = 0.02


@dataclass(frozen=True)
class Setting:
    backend: Any = "inductor"
    mode: str = "default"

    def __str__(self) -> str:
        name = getattr(self.backend, "__name__", self.backend)
        return f"{name}" if self.mode == "default" else f"{name} {self.mode}"

    def compile(self, function: Callable[..., Any]) -> Any:
        return torch.compile(function, backend=self.backend, mode=None if self.mode == "default" else self.mode)


def settings(backends: Sequence[Any], modes: Sequence[str]) -> list[Setting]:
    """Only inductor has modes."""
    if not (backends and modes):
        raise UsageError('backends and modes each need an item, as in backends=["inductor"], modes=["default"]')
    names, known_modes = torch.compiler.list_backends(exclude_tags=()), list(torch._inductor.list_mode_options())
    for backend in backends:
        if not callable(backend) and backend not in names:
            raise unknown("backend", backend, names)
    for mode in modes:
        if mode not in known_modes:
            raise unknown("mode", mode, known_modes)
    return [Setting(b, mode) for b in backends for mode in (modes if b == "inductor" else ["default"])]


@contextmanager
def fresh_compiler() -> Iterator[None]:
    """Past a limit of variants of one function, torch runs it eagerly without a word. So its cache is emptied."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    # With eager's own random numbers, dropout can be compared.
    with torch._inductor.config.patch(fallback_random=True), torch._dynamo.config.patch(suppress_errors=False):
        try:
            yield
        except Exception as error:
            if "InvalidCxxCompiler" not in f"{error!r} {error}":
                raise
            fix = 'Install g++ or clang++, or name yours in CXX. backends=["aot_eager"] needs none.'
            raise IncompleteError(f"inductor found no working C++ compiler. {fix}") from None


def graphs_compiled() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def graph_breaks() -> list[tuple[str, str]]:
    """The reason for each, and its place where torch recorded one."""
    placed = [
        (str(found.reason).strip().partition("\n")[0], f"{Path(frame.filename).name}:{frame.lineno}  {frame.line}")
        for found in torch._dynamo.utils.graph_break_reasons
        for frame in found.user_stack[-1:]
    ]
    counted = [text.strip().partition("\n")[0] for text in torch._dynamo.utils.counters["graph_break"]]
    return list(dict.fromkeys(placed + [(reason, "") for reason in counted if reason not in dict(placed)]))


@dataclass(frozen=True)
class Race:
    """Seconds per call in each round. The two sides took turns."""

    first_call: float
    eager: tuple[float, ...]
    compiled: tuple[float, ...]

    @property
    def eager_seconds(self) -> float:
        return statistics.median(self.eager)

    @property
    def compiled_seconds(self) -> float:
        return statistics.median(self.compiled)

    @property
    def compile_seconds(self) -> float:
        return max(self.first_call - self.compiled_seconds, 0)

    @property
    def speed_up(self) -> tuple[float, ...]:
        """The lower quartile, the median and the upper quartile of the rounds' ratios."""
        return tuple(statistics.quantiles(a / b for a, b in zip(self.eager, self.compiled, strict=True)))

    @property
    def calls_to_repay(self) -> int | None:
        """None unless the compiled side was faster in three rounds of four."""
        saved = self.eager_seconds - self.compiled_seconds
        return math.ceil(self.compile_seconds / saved) if saved > 0 and self.speed_up[0] > 1 else None

    COLUMNS = ("compile s", "eager ms", "compiled ms", "speed-up (quartiles)", "calls to repay")

    @property
    def cells(self) -> tuple[str, ...]:
        low, median, high = self.speed_up
        return (
            f"{self.compile_seconds:.1f}",
            *(f"{seconds * 1e3:.4g}" for seconds in (self.eager_seconds, self.compiled_seconds)),
            f"{median:.2f} ({low:.2f}–{high:.2f})",
            "no clear gain" if self.calls_to_repay is None else f"{self.calls_to_repay:,}",
        )


def timed(call: Callable[[], object], clock: Callable[[], float] = time.perf_counter, repeats: int = 1) -> float:
    start = clock()
    for _ in range(repeats):
        call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (clock() - start) / repeats


def race(
    eager: Callable[[], object],
    compiled: Callable[[], object],
    first_call: float,
    rounds: int = _ROUNDS,
    clock: Callable[[], float] = time.perf_counter,
) -> Race:
    """`compiled` has been called already, which took `first_call` seconds."""
    repeats = math.ceil(_ROUND_SECONDS / max(timed(eager), timed(compiled)))
    laps = [(timed(eager, clock, repeats), timed(compiled, clock, repeats)) for _ in range(rounds)]
    return Race(first_call, tuple(lap[0] for lap in laps), tuple(lap[1] for lap in laps))
