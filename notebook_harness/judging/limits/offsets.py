"""Offsets that wrap past 2³¹ or 2³². The arrays are mapped but not touched, and only a few blocks run."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from notebook_harness.core.case import Case
from notebook_harness.core.inputs import BATCH, Sizes
from notebook_harness.core.sizes import at_least
from notebook_harness.core.values import is_drawn_integer
from notebook_harness.cuda import mapping, session
from notebook_harness.judging.backward import backward_at
from notebook_harness.judging.bounds import bound
from notebook_harness.judging.compare import compare
from notebook_harness.judging.limits import child
from notebook_harness.judging.limits.launching import attempted, told
from notebook_harness.judging.messages import describe_exception, spoken
from notebook_harness.judging.point import Point
from notebook_harness.judging.results import ResultBuilder

TOPIC = "32-bit offset"
#: In elements, largest first. The last is where the bytes of a float32 array pass 2³¹.
_BOUNDARIES = (2**32, 2**31, 2**30, 2**29)
#: In bytes. No offset wraps here, yet launches are sampled, so what goes wrong here too is the sampling's doing.
_CONTROLS = (5 * 2**26, 7 * 2**26)
_MARGIN, _GRID_Y = 1.01, 65_535
#: Where a right kernel's first block stops moves with the size. A wrap stays put when that grows by so much.
_CONFIRMING = 1.25
#: A smaller array is an ordinary one.
_MAPPED = 2**22
_ENDS = ("first", "last")
_GAP = "offsets past 2³¹ elements"
_CUT_SHORT = "a sample of the blocks doesn't reach the last element, as when each loops over the array"


def look_for_wraps(plain: Point, builder: ResultBuilder) -> None:
    """A size that `dims` lists fails where any other is a limit."""
    huge = builder.validation.huge_cases
    if not (huge or _growing(plain)):
        return
    if not mapping.IS_LAZY:
        builder.unverified.append(f"{_GAP}: only Linux can map so large an array")
        return
    try:
        (wrapped, gap), *listed = child.results(functools.partial(_search, plain, huge))
    except child.StoppedError as stop:
        (wrapped, gap), listed = ("", f"the host code {stop}"), [("", f"the host code {stop}")] * len(huge)
    for case, (wrong, why) in zip(huge, listed, strict=True):
        if wrong:
            builder.add(None, f"{wrong}, which dims= lists", kind=TOPIC)
        else:
            builder.unverified.append(f"{case}: {why or 'only a few blocks of each launch ran'}")
    if wrapped and not any(wrong for wrong, _ in listed):
        builder.limit(TOPIC, wrapped)
    elif gap:
        builder.unverified.append(f"{_GAP}: {gap}")


def _growing(plain: Point) -> list[str]:
    """The names in the largest input that `dims` leaves free, the batch first."""
    free = [name for name in plain.spec.size_names if name not in plain.spec.allowed_sizes]
    largest_first = sorted(plain.inputs, key=lambda name: -plain.inputs[name].size)
    found = ([n for n in free if n in plain.spec.arguments[name].shape] for name in largest_first)
    return sorted(next(filter(None, found), []), key=lambda name: name != BATCH)


def _indexed(plain: Point) -> list[str]:
    """The sizes that bound an input of indices, and that another input has."""
    arguments, listed = plain.spec.arguments.values(), plain.spec.allowed_sizes
    bounds = (a.high for a in arguments if is_drawn_integer(a) and isinstance(a.high, str) and a.high not in listed)
    return [name for name in dict.fromkeys(bounds) if any(name in other.shape for other in arguments)]


def _search(plain: Point, huge: list[Case]) -> Iterator[tuple[str, str]]:
    """For sizes of our own, and then for each of `huge`: what wraps, or else why nothing could be seen."""
    with session.using(device="emulator", sampled=True):
        names, found = _growing(plain), ("", "")
        for moving in [names[:1], *([names] if names[1:] else [])] if names else []:
            if (found := _Growth(plain, moving).first_wrap())[1] in ("", _CUT_SHORT):
                break
        for name in _indexed(plain):  # an index times a stride wraps, however few threads there are
            found = found if found[0] else max(found, _Growth(plain, [name]).first_wrap(), key=lambda one: bool(one[0]))
        yield found
        for case in huge:
            yield _Growth(plain, [max(case.sizes, key=case.sizes.__getitem__)], case.sizes).at_its_sizes()


class _Seen(NamedTuple):
    """In the calls at one size."""

    #: What went wrong, each under a key that other sizes share.
    faults: dict[str, str]
    #: Why a call couldn't be made.
    refusal: str = ""
    #: The launches of each call.
    calls: tuple[list[session.LaunchRecord], ...] = ()

    @property
    def stalls(self) -> list[str]:
        """A launcher may cut an array at 2³¹ on purpose, and give the rest to another launch."""
        return [
            f"the loop in {launch.kernel} never gets beyond element 2^{stall.boundary.bit_length() - 1} of {stall.name}"
            for launches in self.calls
            for launch in launches
            for stall in launch.stalls
            if not any(other is not launch and stall.array in other.arrays for other in launches)
        ]

    @property
    def striding_grids(self) -> set[tuple]:
        return {(launch.kernel, launch.grid) for launches in self.calls for launch in launches if launch.strides}


class _Growth:
    """The plain point, with some sizes grown. Its own values lie at both ends of each input, and zeros between."""

    def __init__(self, plain: Point, names: list[str], sizes: Sizes | None = None) -> None:
        self.names, self.sizes = names, sizes or plain.case.sizes
        ends = {**self.sizes, **{name: plain.case.sizes[name] for name in names}}
        self.plain = plain if ends == plain.case.sizes else Point(plain.copies, replace(plain.case, sizes=ends))
        grown = [self.plain.inputs[n] for n, a in plain.spec.arguments.items() if set(names) & set(a.shape)]
        follows = BATCH in names  # outputs usually have the batch, and may be larger than any input
        self.widest = max((*grown, *(self.plain.outputs.values() if follows else ())), key=np.size)
        self.with_gradients = bool(backward_at(plain).targets)

    def first_wrap(self) -> tuple[str, str]:
        """From the largest size down, since most kernels are right there."""
        wrong, refusal = "", ""
        for boundary in _BOUNDARIES:
            if (sizes := self._sizes_for(boundary)) is None:
                return wrong, "where= allows no such size"
            found, refusal = self._faults(sizes)
            real = [words for key, words in found.items() if key not in self._artefacts]
            if real:
                wrong = f"{real[0]}, past 2^{boundary.bit_length() - 1} elements ({_spelt(sizes)})"
            elif not (refusal and boundary == _BOUNDARIES[0]):
                hidden = next((words for key, words in found.items() if not key.endswith(_ENDS)), "")
                hidden = hidden and f"at a smaller size already, {hidden}"
                is_cut_short = {key.rpartition(" ")[2] for key in found} == {"last"}
                return wrong, "" if wrong else refusal or hidden or (_CUT_SHORT if is_cut_short else "")
        return wrong, ""

    def at_its_sizes(self) -> tuple[str, str]:
        found, refusal = self._faults(self.sizes)
        real = [words for key, words in found.items() if key.startswith("launch limit") or key not in self._artefacts]
        return (f"{real[0]}, at {_spelt(self.sizes)}", "") if real else ("", refusal)

    @functools.cached_property
    def _artefacts(self) -> set[str]:
        controls = (self._sizes_for(size // self.widest.itemsize, free=True) for size in _CONTROLS)
        return {key for sizes in controls if sizes for key in self._seen(sizes).faults}

    def _sizes_for(self, count: int, free: bool = False) -> Sizes | None:
        """Where several names grow, the first stops at what a grid's y axis holds."""
        sizes = dict(self.plain.case.sizes)
        factor = _MARGIN * count / self.widest.size
        for number, name in enumerate(self.names):
            share = factor ** (1 / (len(self.names) - number))
            wish = math.ceil(sizes[name] * share)
            if number + 1 < len(self.names):
                wish = min(wish, _GRID_Y - 2**12)
            factor /= wish / sizes[name]
            found = (
                {**sizes, name: wish}
                if free and name in self.plain.spec.allowed_sizes
                else at_least(self.plain.spec, sizes, name, wish)
            )
            if found is None:
                return None
            sizes = found
        return sizes

    def _faults(self, sizes: Sizes) -> tuple[dict[str, str], str]:
        """And the refusal. What a grid-stride loop leaves in doubt is settled at a larger size."""
        seen = self._seen(sizes)
        last = {key for key in seen.faults if key.endswith("last") and key not in self._artefacts}
        if not (seen.stalls or (last and seen.striding_grids)):
            return seen.faults, seen.refusal
        count = self.widest.size * math.prod(sizes[name] / self.plain.case.sizes[name] for name in self.names)
        larger = self._sizes_for(int(count * _CONFIRMING), free=True)
        again = self._seen(larger) if larger else _Seen({})
        if seen.striding_grids & again.striding_grids:  # the grid has stopped growing, so any block may have the end
            self._artefacts |= last
        return seen.faults | {words: words for words in seen.stalls if words in again.stalls}, seen.refusal

    def _seen(self, sizes: Sizes) -> _Seen:
        plain, inputs = self.plain, {}
        for name, argument in plain.spec.arguments.items():
            shape, x = argument.shape_for(sizes), plain.inputs[name]
            if argument.high in self.names and is_drawn_integer(argument):
                # The plain point's own values lie at the far end too, so its indices move there.
                shift = sizes[str(argument.high)] - plain.case.sizes[str(argument.high)]
                if sizes[str(argument.high)] > np.iinfo(x.dtype).max:
                    return _Seen({}, f"{name} can't hold such indices")
                x = x + x.dtype.type(shift)
            if argument.make and shape != argument.shape_for(plain.case.sizes):
                return _Seen({}, f"{name} is made by a function, which would have to fill it")
            inputs[name] = (
                x.copy() if argument.make or shape == x.shape else _huge(shape, x, argument.bounds_for(sizes)[0])
            )
        found, calls = dict[str, str](), list[list[session.LaunchRecord]]()
        for upstream in (None, self._upstream) if self.with_gradients else (None,):
            with child.without_walking():
                call = attempted(plain.runner.unused(), {**plain.runner.weights, **inputs}, upstream)
            # A sample of one launch leaves most of what the next one reads unwritten.
            faults = (fault for launch in call.launches for fault in launch.faults)
            found |= {f"{f.kind} {f.places}": told(f) for f in faults if f.kind != "unwritten read"}
            calls.append(call.launches)
            if found or call.error:
                refusal = "" if found or not call.error else f"the layer raised {describe_exception(call.error)[0]}"
                return _Seen(found, refusal, tuple(calls))
            kernel = call.launches[-1].kernel if call.launches else "the layer"
            for name, y in call.results.items() if upstream is None and len(self.names) == 1 else ():
                found |= {
                    f"{name} {end}": f"{kernel} leaves {spoken(name)} wrong or unwritten in its {end} element"
                    for end in self._wrong_ends(name, y)
                }
        return _Seen(found, "", tuple(calls))

    @staticmethod
    def _upstream(y: np.ndarray) -> np.ndarray:
        return _huge(y.shape, np.ones([min(n, 1) for n in y.shape], y.dtype), 0)

    def _wrong_ends(self, name: str, y: np.ndarray) -> Iterator[str]:
        """A wrapped offset that stays in bounds takes or gives other values than it does in a small array."""
        small = self.plain.outputs.get(name)
        if self.plain.is_random or small is None or not (small.size and y.size and small.ndim == y.ndim):
            return
        if small.shape == y.shape and self.names[0] not in _indexed(self.plain):  # it sums over what has grown
            return
        for end, index in zip(_ENDS, ((0,) * y.ndim, (-1,) * y.ndim), strict=True):
            got = small.copy()
            got[index] = y[index]
            if not compare(got, small, bound(self.plain, name).times(2)).ok:
                yield end


class _Untouched(np.ndarray):
    """A launcher's `copy` of a huge input is as lazy as the input."""

    _again: Any = None

    def copy(self, order: Any = "C") -> Any:
        return self._again() if self._again else super().copy(order)


def _huge(shape: tuple[int, ...], ends: np.ndarray, least: float) -> np.ndarray:
    """With `ends` at its first corner and its last. Between them it holds zero, or `least` if that is more."""
    count, filling = math.prod(shape) * ends.itemsize, np.array(max(least, 0), ends.dtype).tobytes()
    lazy = mapping.repeated(filling, count) if any(filling) and count > _MAPPED else mapping.zeros(max(count, 1))
    array = lazy[:count].view(ends.dtype).reshape(shape).view(_Untouched)
    if any(filling) and count <= _MAPPED:
        array[...] = max(least, 0)
    for corner in (
        [slice(n) for n in ends.shape],
        [slice(size - n, None) for size, n in zip(shape, ends.shape, strict=True)],
    ):
        array[tuple(corner)] = ends
    array._again = functools.partial(_huge, shape, ends, least)
    return array


def _spelt(sizes: Sizes) -> str:
    return " ".join(f"{name}={size}" for name, size in sizes.items())
