"""How much of the sweep is affordable. Work is counted and never timed, so a run repeats on any machine."""

import contextlib
import math
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import psutil

from notebook_harness.core.case import Case
from notebook_harness.core.sizes import elements as elements_of
from notebook_harness.core.spec import Spec
from notebook_harness.cuda import session
from notebook_harness.errors import UsageError
from notebook_harness.judging.effort import FULL, QUICK, QUICK_BUT_MEASURED, Effort
from notebook_harness.judging.point import Point

#: Each counts the elements that a framework's operators touch within its block. `adapters` fills this.
METERS: list[Callable[[], AbstractContextManager[list[int]]]] = []

#: A call's work is in elements touched. Up to the first figure a case gets full effort; past the second, none.
_FULL_WORK, _MOST_WORK = 2**22, 2**25
#: However costly the cheapest case is, those within this factor of it are run too.
_BESIDE_THE_CHEAPEST = 4
#: Our own passes over each input, weight and output, for one call; and NumPy's over each temporary array.
OWN_PASSES, _NUMPY_PASSES = 8, 4
#: Memory is counted in steps of so many bytes, so that Python's own objects don't show.
_GRAIN = 2**17
#: What the checks hold at once, for each element of the inputs and of the weights.
_BYTES_PER_INPUT, _BYTES_PER_WEIGHT = 160, 64
#: A case with no size above this costs about as much as the plainest.
_SMALL_SIZE = 30


def check_fits(spec: Spec, cases: list[Case]) -> None:
    """Raises for a case that this machine can't hold."""
    room = 0 if spec.subject.is_recorded else _memory()
    for case in {(case.variant, *case.sizes.values()): case for case in cases if room}.values():
        variant = spec.variant(case.variant)
        elements = elements_of(variant, case.sizes)
        weights = sum(weight.size for weight in variant.subject.named_weights().values())
        if (needed := _BYTES_PER_INPUT * elements + _BYTES_PER_WEIGHT * weights) > room:
            sizes = "".join(f" {name}={size}" for name, size in case.sizes.items())
            raise UsageError(
                f"{spec.title} is too large{' at' if sizes else ''}{sizes}: {elements:,} input elements and "
                f"{weights:,} weights need about {needed / 2**30:,.1f} GiB of memory, and there are "
                f"{room / 2**30:.1f}. Give smaller shapes or dims=, or take a model part by part with validate_model."
            )


def check_inputs_fit(spec: Spec, case: Case) -> None:
    """For a model, whose weights are taken a layer at a time."""
    if (needed := _BYTES_PER_INPUT * (elements := elements_of(spec, case.sizes))) > (room := _memory()):
        raise UsageError(
            f"{elements:,} input elements need about {needed / 2**30:,.1f} GiB of memory, and there are "
            f"{room / 2**30:.1f}. Give smaller shapes."
        )


def _memory() -> int:
    limits = [psutil.virtual_memory().total]
    if hasattr(psutil, "RLIMIT_AS") and (allowed := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(allowed)
    return int(min(limits))


class Budget:
    """For the cases of one variant, in the order of the sweep."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._work: dict[tuple[int, ...], tuple[Case, int]] = {}

    def admits(self, case: Case) -> bool:
        """By the work measured on smaller cases, and on this one if it has been. What `dims` lists is always run."""
        if not (name := self._longest(case)) or name in self.spec.allowed_sizes:
            return True
        most = max(_MOST_WORK, _BESIDE_THE_CHEAPEST * min((work for _, work in self._work.values()), default=0))
        size = case.sizes[name]
        known = sorted(
            (c.sizes[name], w) for c, w in self._work.values() if self._longest(c) == name and c.sizes[name] <= size
        )
        if not (known and all(known[0])):  # an empty array says nothing of how work grows
            return True
        (first, least), (last, work) = known[0], known[-1]
        power = math.log(work / least) / math.log(last / first) if last >= 4 * first else 1
        return bool(work * (size / last) ** power <= most) if last >= 4 * first or last == size else work <= most

    def effort(self, point: Point, is_plainest: bool) -> Effort:
        """It runs the point's reference."""
        key = tuple(point.case.sizes.values())
        if key not in self._work:
            self._work[key] = point.case, _measured_work(point)
        return FULL if self._work[key][1] <= _FULL_WORK else QUICK_BUT_MEASURED if is_plainest else QUICK

    @staticmethod
    def _longest(case: Case) -> str:
        name = max(case.sizes, key=case.sizes.__getitem__, default="")
        return name if name and case.sizes[name] > _SMALL_SIZE else ""


def _measured_work(point: Point) -> int:
    """Of one forward call of the reference, which is called most. A first call has warmed its caches."""
    work = OWN_PASSES * sum(array.size for array in point.arrays.values())
    if (form := point.reference) is None:
        return work
    with session.using(log=None), metering() as touched:
        outputs = form.at(form.arrays)
    return work + OWN_PASSES * sum(y.size for y in outputs.values()) + sum(touched)


@contextlib.contextmanager
def metering() -> Iterator[list[int]]:
    """Once the block has ended, the list holds the elements that each framework's operators touched in it."""
    totals = list[int]()
    with contextlib.ExitStack() as stack:
        counts = [stack.enter_context(meter()) for meter in (_numpy_meter, *METERS)]
        yield totals
    totals += map(sum, counts)


@contextlib.contextmanager
def _numpy_meter() -> Iterator[list[int]]:
    """NumPy has no hook on its operators, so its work is taken from the most memory that its arrays held."""
    count, tracing = list[int](), tracemalloc.is_tracing()
    tracemalloc.reset_peak() if tracing else tracemalloc.start()
    before = tracemalloc.get_traced_memory()[0]
    try:
        yield count
        grains = (tracemalloc.get_traced_memory()[1] - before) // _GRAIN
        count.append(_NUMPY_PASSES * grains * _GRAIN // 8)
    finally:
        if not tracing:
            tracemalloc.stop()
