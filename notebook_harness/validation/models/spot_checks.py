"""The checks of forward passes, for one layer on its real inputs. Each gives the message of a pass, or raises."""

import functools

import numpy as np

from notebook_harness.adapters.batching import Axes, Batching, blended, take
from notebook_harness.core import randomness, storage
from notebook_harness.core.runner import named_outputs
from notebook_harness.numerics.floats import identical, is_float
from notebook_harness.numerics.tolerance import Arrays
from notebook_harness.validation.models.spot import MismatchError, NotApplicableError, Spot, spoken


def reference(spot: Spot) -> str:
    if not any(is_float(array.dtype) for array in (*spot.inputs.values(), *spot.outputs.values())):
        raise NotApplicableError("it does no float arithmetic")
    if all(y.dtype == np.float64 for y in spot.outputs.values()):
        raise NotApplicableError("it runs in float64, so it has no finer form")
    if not spot.expected:
        raise NotApplicableError("it doesn't run in float64", unverified=True)
    spot.compare_outputs(spot.outputs, spot.expected, "its float64 form gives")
    return "matches its float64 form"


def serialization(spot: Spot) -> str:
    loaded = spot.source.rebuilt(storage.load(*storage.dump(spot.source.save())))
    # Not through `run`, which would put the original's state back in place of what was loaded.
    loaded.reset({}, spot.seed)
    randomness.seed_globals(spot.seed)
    got = named_outputs(loaded.forward(*(x.copy() for x in spot.inputs.values())))
    headline = "after saving and loading, {subject} is {pattern}"
    spot.compare_outputs(got, spot.outputs, "the original gives", headline, sides=2)
    return "gives the same outputs after saving and loading"


def purity(spot: Spot) -> str:
    other_inputs, other_outputs = spot.other
    layer, given = spot.prepared(spot.source.with_arrays({}), spot.inputs)
    first = named_outputs(layer.forward(*given))
    kept = {name: y.copy() for name, y in first.items()}
    for (name, x), after in zip(spot.inputs.items(), given, strict=True):
        if name not in spot.overwrites and not identical(x, after):
            raise MismatchError(f"forward overwrites {name}", "A module declares that with the attribute inplace=True.")
    second = spot.run(other_inputs, layer)
    for name, y in first.items():
        if not identical(y, kept[name]):
            raise MismatchError(f"a later call overwrites {spoken(name)} of an earlier one")
    headline = "{subject} depends on earlier calls"
    spot.compare_outputs(spot.run(spot.inputs, layer), kept, "the first call gave", headline, sides=2)
    if not all(identical(second[name], y) for name, y in other_outputs.items()):
        elsewhere = spot.with_inputs(other_inputs)
        elsewhere.compare_outputs(second, other_outputs, "a fresh copy gives", headline, sides=2)
    return "leaves its inputs alone, and remembers nothing"


def batch(spot: Spot) -> str:
    if isinstance(spot.batching, NotApplicableError):
        raise spot.batching
    run = _Rearrangement(spot, spot.batching)
    if not run.outputs:
        raise NotApplicableError("no output has a batch axis")
    size, rows = run.size, np.arange(run.size)
    random = not _same(spot.run(spot.inputs, seed=1), spot.outputs) and _same(spot.run(spot.inputs), spot.outputs)
    movable = spot.batching.resizable and not random
    if size > 1:
        run.with_new_neighbours(rows, rows[1::2])
    elif movable and not run.opaque:
        run.with_new_neighbours(np.zeros(2, int), np.array([1]))
    else:
        raise NotApplicableError("its one sample can't be given a neighbour: pass a batch of two", unverified=True)
    if size > 1 and not (movable and run.split()):
        spot.unverified.append("its samples could be given new neighbours, but not split")
    return "samples are independent, " + ("bit for bit" if run.bitwise else "within rounding")


def _same(outputs: Arrays, others: Arrays) -> bool:
    return all(identical(outputs[name], y) for name, y in others.items())


class _Rearrangement:
    """Runs a layer on other arrangements of its samples."""

    def __init__(self, spot: Spot, batching: Batching) -> None:
        self.spot, self.size, self.opaque, self.bitwise = spot, batching.size, batching.opaque, True
        self.inputs = dict(zip(spot.inputs, batching.inputs, strict=True))
        self.outputs: dict[str, Axes] = {
            n: axes for n, axes in zip(spot.outputs, batching.outputs, strict=True) if axes
        }

    def point(self, inputs: Arrays, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: take(x, self.inputs[name], self.size, rows) for name, x in inputs.items()}

    def with_new_neighbours(self, rows: np.ndarray, kept: np.ndarray) -> None:
        mine, others = self.point(self.spot.inputs, rows), self.point(self.spot.other[0], rows)
        point = {name: blended(x, others[name], self.inputs[name], len(rows), kept) for name, x in mine.items()}
        self.compare(self.spot.run(point), rows, kept, "when the other samples in the batch change")

    def split(self) -> bool:
        """False if the layer refuses because something that can't be split, such as a cache, holds the batch too."""
        for rows in np.split(np.arange(self.size), [1]):
            try:
                outputs = self.spot.run(self.point(self.spot.inputs, rows))
            except Exception:
                if self.opaque:
                    return False
                raise
            self.compare(outputs, rows, np.arange(len(rows)), "when the batch is split")
        return True

    def compare(self, outputs: Arrays, rows: np.ndarray, kept: np.ndarray, change: str) -> None:
        """`outputs` are of the samples `rows`, of which those at the positions `kept` are as they were."""
        for name, axes in self.outputs.items():
            original = self.spot.outputs[name]
            shape = take(np.broadcast_to(False, original.shape), axes, self.size, rows).shape
            if outputs[name].shape != shape:
                raise MismatchError(f"{spoken(name)} has shape {outputs[name].shape} {change}, not {shape}")
            got, expected = take(outputs[name], axes, len(rows), kept), take(original, axes, self.size, rows[kept])
            slack = functools.partial(self._slack, name, rows[kept])
            source = f"in the original batch of {self.size} it is"
            self.spot.compare(spoken(name), got, expected, slack, source, f"{{subject}} changes {change}", sides=2)
            self.bitwise = self.bitwise and identical(got, expected)

    def _slack(self, name: str, rows: np.ndarray) -> np.ndarray:
        slack = np.broadcast_to(self.spot.slack[name], self.spot.outputs[name].shape)
        return take(slack, self.outputs[name], self.size, rows)
