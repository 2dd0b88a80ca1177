"""The `batch` check."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from notebook_harness.core import randomness, values
from notebook_harness.core.inputs import BATCH
from notebook_harness.core.layer import Refusal
from notebook_harness.core.result import Finding, Result, Status
from notebook_harness.core.runner import ContractError, attempt, raised_by_layer
from notebook_harness.cuda import session
from notebook_harness.errors import IncompleteError
from notebook_harness.judging import batch_axes, domain, excuses
from notebook_harness.judging.backward import Backward, backward_at
from notebook_harness.judging.batch_axes import Axes, Batching
from notebook_harness.judging.bounds import bound
from notebook_harness.judging.compare import EXACT
from notebook_harness.judging.messages import spoken
from notebook_harness.judging.point import Point
from notebook_harness.judging.results import ResultBuilder
from notebook_harness.judging.validation import Validation
from notebook_harness.numerics.floats import all_finite, as_type, identical, same_bits, wide
from notebook_harness.numerics.tolerance import Arrays

_DECLARE = 'If there is a batch axis, name it "batch" in the input shapes. If there is none, pass batched=False.'
#: A batch that only splits into more pieces than this is split in two.
_MOST_PIECES = 64
_NOT_FINITE = ((np.nan, "NaN"), (np.inf, "infinity"))
_SCALES = (4, 2, 1 / 2, 1 / 4, 1 / 8)
#: So many elements, with a correlation this near 1, are on a line by no chance.
_TELLING, _ON_A_LINE = 32, 1e-12


def check_batch(validation: Validation) -> Result:
    """A sample's output and input gradient don't depend on its neighbours, its position or how the
    batch is split, and weight gradients add up over the splits."""
    builder = ResultBuilder(validation, "batch")
    if not validation.spec.batched:
        return builder.skip("the layer has no batch axis")
    inexact: list[tuple[int, str]] = []
    per_sample = False
    for point in builder.each_point():
        ran, before = False, len(builder.findings)
        with builder.catching(point):
            if (ran := bool(point.outputs)) and point.batching and point.batching.size:
                inexact += (batch := _Batch(point, point.batching, builder)).examine()
                per_sample = per_sample or batch.has_samples
        if ran and point.batching and point.batching.guessed:
            builder.findings[before:] = [_under_a_guess(f, point, point.batching) for f in builder.findings[before:]]
    if validation.points and not builder.comparisons and builder.has_used(excuses.SHIFTED_DRAWS):
        builder.unverified.append(f"batch: {excuses.SHIFTED_DRAWS.cause}")
        return builder.skip("any change to a sample's neighbours shifts its random numbers")
    if validation.points and not builder.comparisons:
        builder.unverified.append("batch: no case has two samples to set against each other")
        return builder.skip("the inputs have no axis that could be a batch, or allow only one sample")
    bits = f"within rounding, but not bit for bit: {min(inexact)[1]}" if inexact else "bit for bit"
    claim = "samples are independent" if per_sample else "the order of the samples doesn't matter"
    return builder.conclude(f"{claim} on {builder.cases_compared()}, {bits}")


def _under_a_guess(finding: Finding, point: Point, batching: Batching) -> Finding:
    """Mixing along an axis that was only guessed to be the batch may be the layer's very purpose."""
    known = any(known.covers(point.case, str(finding)) for known in point.spec.known.get("batch", ()))
    if finding.kind.endswith("(bitwise)") or (known and finding.status == Status.FAILED):
        return finding
    headline = f"taking axis {next(iter(batching.inputs.values()))[0].index} as the batch, {finding.headline}"
    return replace(finding, status=Status.INCOMPLETE, headline=headline, details=(*finding.details, _DECLARE))


class _Batch:
    """One point's batch, run again in other arrangements."""

    def __init__(self, point: Point, batching: Batching, builder: ResultBuilder) -> None:
        self.point, self.batching, self.builder = point, batching, builder
        self.size, self.rows = batching.size, np.arange(batching.size)
        self.inexact: list[tuple[int, str]] = []
        listed = point.spec.allowed_sizes.get(BATCH, [])
        others = (size for size in (*range(2, 10), *listed, 2 * self.size, 1) if size not in (0, self.size))
        self.other_size = next(filter(self._allows, others), None)
        #: By output or gradient. A gradient has its target's.
        self.axes: dict[str, Axes] = {**batching.inputs, **self._output_axes()}
        self.has_samples = any(self.axes.get(name) for name in point.outputs)
        self.backward = (
            self._backward() if point.effort.thorough and (point.spec.bitwise or point.has_ordinary_values) else None
        )
        self.whole = {name: y for name, y in point.outputs.items() if name in self.axes}
        self.whole |= self.backward.gradients if self.backward else {}

    def _allows(self, size: int) -> bool:
        name, axes = next(iter(self.batching.inputs.items()))
        item = self.point.spec.arguments[name].shape[axes[0].index]
        sizes = {**self.point.case.sizes, **({item: size} if isinstance(item, str) else {})}
        return self.batching.resizable and self.point.spec.allows(sizes)

    def _output_axes(self) -> dict[str, Axes]:
        """Those that follow the batch size. An output whose samples can't be told apart is left out."""
        point, other = self.point, self.other_size
        if (recorded := self.batching.outputs) is not None:
            return {name: axes for name, axes in zip(point.outputs, recorded, strict=True) if axes is not None}
        if other is None:
            shapes = {name: y.shape for name, y in point.outputs.items()}
            return {n: (batch_axes.BatchAxis(s.index(self.size)),) if self.size in s else () for n, s in shapes.items()}
        resized, found = (
            point.runner.forward(self.batching.taken(point.arrays, batch_axes.resized(self.size, other))),
            {},
        )
        for name, y in point.outputs.items():
            seen = f"{spoken(name)} has shape {y.shape} for {self.size} sample(s) and {resized[name].shape} for {other}"
            if y.ndim != resized[name].ndim:
                raise ContractError(seen)
            if (axes := batch_axes.find_axes(y, self.size, resized[name], other)) is None:
                raise IncompleteError(f"{seen}, so its samples can't be told apart")
            found[name] = axes
        return found

    def _backward(self) -> Backward | None:
        """Under an output such as a mean loss, every gradient depends on every sample, so that output gets no
        upstream gradient. If all are such, the gradients can only be reordered."""
        backward = backward_at(self.point)
        shared = [name for name in backward.upstream if len(self.axes.get(name, ())) != 1]
        self.gradients_per_sample = len(shared) < len(backward.upstream)
        if shared and self.gradients_per_sample:
            backward = backward.with_upstream({name: 0 * backward.upstream[name] for name in shared})
        return backward if backward.targets and all(name in self.axes for name in backward.upstream) else None

    def examine(self) -> list[tuple[int, str]]:
        """Gives the batch size, and a description, of each run whose bits differed."""
        point, unverified = self.point, self.builder.unverified
        for name in point.outputs:
            if not self.axes.get(name):
                unverified.append(
                    f"batch: {spoken(name)} has no batch axis, so only the order of the samples was tested"
                )
        if self.size == 1:
            self._among_others()
        elif not self._with_other_neighbours(
            self.rows, np.sort(point.case.rng("kept").permutation(self.size)[: self.size // 2])
        ):
            pass
        elif point.is_random:
            unverified.append("batch: a random layer's samples can't be moved, only given other neighbours")
            self._with_fewer_neighbours()
        elif self._reordered():
            self._split()
            self._beside_nan()
        return self.inexact

    def _among_others(self) -> None:
        if self.other_size and not (self.point.is_random or self.batching.opaque):
            rows, change = np.zeros(self.other_size, int), f"when its sample is one of {self.other_size}"
            if self._compare(
                self._per_sample(self._run(self.batching.taken(self.point.arrays, rows), rows)), rows, change
            ):
                self._with_other_neighbours(rows, np.array([0]))

    def _per_sample(self, results: Arrays) -> dict[str, np.ndarray]:
        own = [
            name
            for name in self.whole
            if self.axes.get(name) and (name in self.point.outputs or self.gradients_per_sample)
        ]
        return {name: results[name] for name in own if name in results}

    def _take(self, name: str, array: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return batch_axes.take(array, self.axes.get(name, ()), self.size, rows)

    def _run(self, arrays: Arrays, rows: np.ndarray) -> dict[str, np.ndarray]:
        results = self.point.runner.forward(arrays)
        if self.backward:
            upstream = {name: self._take(name, u, rows) for name, u in self.backward.upstream.items()}
            if all(results[name].shape == u.shape for name, u in upstream.items()):
                results |= self.point.runner.gradients(arrays, upstream)
        return results

    def _neighbours(self) -> Iterator[Arrays]:
        """Inputs to take new neighbours from. Loud ones show a small leak."""
        point, case = self.point, self.point.case
        if case.values == "example":
            yield from values.unlike(point.spec, point.inputs)
            return
        loud = [case.loud_values] if case.values == "normal" else []
        for kind in (*loud, case.values):
            drawn = values.draw_inputs(point.spec, replace(case, values=kind), "neighbours")
            rolled = self.batching.taken(drawn, np.roll(self.rows, 1))
            yield {name: as_type(array, point.inputs[name].dtype) for name, array in rolled.items()}

    def _with_other_neighbours(self, rows: np.ndarray, kept: np.ndarray) -> bool:
        """Of a batch of the samples `rows`, those at the positions `kept` stay."""
        point, mine = self.point, self.batching.taken(self.point.inputs, rows)
        for neighbours in self._neighbours() if self.has_samples else ():
            others = self.batching.taken(neighbours, rows)
            inputs = {
                n: batch_axes.blended(mine[n], others[n], a, len(rows), kept) for n, a in self.batching.inputs.items()
            }
            arrays = {**point.arrays, **inputs}
            if point.effort.thorough and not domain.is_usable(point.with_inputs(inputs)):
                continue
            vouched_for = point.effort.thorough and point.case.values != "example"
            if not (results := self._run(arrays, rows) if vouched_for else attempt(self._run, arrays, rows)):
                continue
            if point.is_random and self._draws_follow_the_values(arrays):
                self.builder.excuse(excuses.SHIFTED_DRAWS, point.case)
                return self._with_scaled_neighbours(kept)
            return self._compare(self._per_sample(results), rows, "when the other samples in the batch change", kept)
        return True

    def _beside_nan(self) -> None:
        """Every other sample is NaN, and then infinite. A reference that lets those through allows the layer to."""
        point, builder = self.point, self.builder
        free = {n: axes for n, axes in self.batching.inputs.items() if values.may_be_anything(point.spec, n)}
        wanted = point.has_ordinary_values and point.effort.thorough and not builder.validation.recording
        if not (wanted and free and self.has_samples) or builder.findings:
            return
        for first, (value, words) in enumerate(_NOT_FINITE):
            kept = self.rows[first::2]
            inputs = {
                name: batch_axes.blended(
                    point.inputs[name], np.full_like(point.inputs[name], value), axes, self.size, kept
                )
                for name, axes in free.items()
            }
            beside = point.with_inputs(inputs)
            with session.using(log=[]):  # a kernel that they lead astray is for `gpu` to report
                results = self._per_sample(attempt(point.runner.forward, beside.arrays))
                if not self._changes(results, point.outputs, kept):
                    continue
                leaks = point.reference and (
                    not beside.reference
                    or self._changes(beside.reference.outputs, point.reference.outputs, kept, only_nan=True)
                )
            if not (leaks and point.has_independent_reference):
                own = ("NaN in another sample", "its float64 form does so too") if leaks else None
                with builder.as_a_limit(point, lambda own=own: own):  # type: ignore[misc]
                    self._compare(results, self.rows, f"when other samples in the batch hold {words}", kept)

    def _changes(self, new: Arrays, old: Arrays, kept: np.ndarray, only_nan: bool = False) -> bool:
        """Whether an output of the samples `kept` differs: at all, or by being no longer finite."""
        names = [name for name, y in new.items() if self.axes.get(name) and y.shape == old[name].shape]
        pairs = [(self._take(name, new[name], kept), self._take(name, old[name], kept)) for name in names]
        return any(not identical(a, b) and not (only_nan and all_finite(a)) for a, b in pairs)

    def _with_scaled_neighbours(self, kept: np.ndarray) -> bool:
        """Scaling keeps their signs, and so often their draws. That it does at every scale is no chance."""
        point, own = self.point, self._draws(self.point.arrays)
        moving = {n: a for n, a in self.batching.inputs.items() if point.spec.arguments[n].grad}
        for scale in _SCALES if point.case.values == "normal" and moving else ():
            arrays = dict(point.arrays)
            for name, axes in moving.items():
                x = point.inputs[name]
                arrays[name] = batch_axes.blended(x, as_type(scale * wide(x), x.dtype), axes, self.size, kept)
            if self._draws(arrays) != own:
                break
            if scale == _SCALES[-1]:
                results = self._per_sample(self._run(arrays, self.rows))
                return self._compare(results, self.rows, "when the other samples in the batch change", kept)
        return True

    def _with_fewer_neighbours(self) -> None:
        """For a random layer, whose first samples often draw the same numbers in a smaller batch."""
        point, rows = self.point, self.rows[:-1]
        if not (point.case.values == "normal" and self._allows(len(rows))):
            return
        results = self._per_sample(point.runner.forward(self.batching.taken(point.arrays, rows)))
        for name, got in results.items():
            expected = self._take(name, self.whole[name], rows)
            if got.shape == expected.shape and got.size >= _TELLING and _same_draws(wide(got), wide(expected)):
                self._compare({name: got}, rows, f"when a batch of {self.size} is split to {len(rows)}")

    def _draws_follow_the_values(self, arrays: Arrays) -> bool:
        """A layer that draws only for some elements, as RReLU does, shifts its stream with the neighbours. Two sets
        of neighbours often need as many numbers by chance, so values of one sign are tried too."""
        floats = {name: x for name, x in self.point.inputs.items() if self.point.spec.arguments[name].grad}
        signed = ({**arrays, **{n: as_type(s * np.abs(wide(x)), x.dtype) for n, x in floats.items()}} for s in (1, -1))
        own = self._draws(self.point.arrays)
        return any(self._draws(one) not in (None, own) for one in (arrays, *signed))

    def _draws(self, arrays: Arrays) -> object:
        """Where the generators stand after a call; None if it raises."""
        with randomness.preserved():
            ran = attempt(self.point.runner.forward, arrays)
            return (randomness.global_states(), self.point.runner.layer.draws()) if ran else None

    def _reordered(self) -> bool:
        # A cache or a table that follows the samples can't be reordered with them.
        if self.batching.opaque or not self.batching.resizable or (self.has_samples and not self.point.effort.thorough):
            return True
        order = self.point.case.rng("batch order").permutation(self.size)
        rows = np.roll(order, 1)[np.argsort(order)]  # one cycle, so every sample moves
        return self._compare(
            self._run(self.batching.taken(self.point.arrays, rows), rows), rows, "when the samples are reordered"
        )

    def _split(self) -> None:
        splits = (np.split(self.rows, sorted(set(cuts))) for cuts in self._cuts())
        pieces = next((p for p in splits if all(len(rows) and self._allows(len(rows)) for rows in p)), [])
        if not (self.has_samples and pieces):
            self.builder.unverified += (
                ["batch: the samples could be given new neighbours, but not split"] if self.has_samples else []
            )
            return
        totals = {
            name: np.zeros(g.shape) for name, g in self.whole.items() if name not in (*self.point.outputs, *self.axes)
        }
        for rows in pieces:
            try:
                results = self._run(self.batching.taken(self.point.arrays, rows), rows)
            except Exception as error:
                if raised_by_layer(error) and self._refuses_a_single_value(error):
                    self.builder.excuse(excuses.REFUSED, self.point.case)
                    return
                if not (self.batching.opaque and raised_by_layer(error)):
                    raise
                self.builder.unverified.append(
                    "batch: an argument such as a cache holds the batch too, so it wasn't split"
                )
                return
            if not self._compare(
                self._per_sample(results), rows, f"when a batch of {self.size} is split to {len(rows)}"
            ):
                return
            totals = {name: total + wide(results.get(name, 0)) for name, total in totals.items()}
        for name in totals if self.backward and self.gradients_per_sample and self.point.has_ordinary_values else ():
            subject, limit = (
                spoken(name, self.point.arrays),
                bound(self.point, name, self.backward).times(1 + len(pieces)),
            )
            headline = "{subject} is not the sum over a split batch"
            self.builder.compare(
                self.point, subject, self.whole[name], totals[name], limit, "the parts add up to", headline
            )

    def _refuses_a_single_value(self, error: BaseException) -> bool:
        """Torch's group norm takes one value for each group from a larger batch, but not from a batch of one."""
        is_deliberate = self.point.spec.subject.refusal(error) == Refusal.DELIBERATE
        return is_deliberate and bool(self.point.runner.ask("normalises_single_values", self.point.arrays))

    def _cuts(self) -> Iterator[tuple[int, ...]]:
        if self.size > 2 and self.point.effort.thorough:
            yield 1, 1 + self.size // 2
        for step in (*self.point.spec.allowed_sizes.get(BATCH, []), *range(1, self.size)):
            if 0 < step < self.size:
                yield (step,)
                if self.size <= _MOST_PIECES * step:
                    yield tuple(range(step, self.size, step))

    def _compare(self, results: Arrays, rows: np.ndarray, change: str, kept: np.ndarray | None = None) -> bool:
        """`results` are of the samples `rows`, of which those at the positions `kept` are as they were."""
        held, point = True, self.point
        for name in filter(results.__contains__, self.whole):
            axes, subject, whole = self.axes.get(name, ()), spoken(name, point.arrays), self.whole[name]
            if (shape := batch_axes.shape_taken(whole.shape, axes, self.size, len(rows))) != results[name].shape:
                self.builder.add(
                    point, f"{subject} has shape {results[name].shape} {change}, not {shape}", kind=f"{subject} shape"
                )
                return False
            got = results[name] if kept is None else batch_axes.take(results[name], axes, len(rows), kept)
            same_rows = functools.partial(self._of_rows, name, rows if kept is None else rows[kept])
            expected = same_rows(whole)
            # A sum over samples, such as a weight gradient, is bound to change with their order.
            same, exact = identical(got, expected), point.spec.bitwise and bool(axes)
            limit = EXACT if same and exact else bound(point, name, self.backward).times(2).mapped(same_rows)
            headline = "{subject} changes " + ("when the batch is split" if "split" in change else change)
            source = f"in the original batch of {self.size} it is"
            held = self.builder.compare(point, subject, got, expected, limit, source, headline) and held
            if held and axes and not same:
                self.inexact.append((len(rows), f"{subject} changes {change} ({point.case})"))
                if exact:
                    self._fail_bitwise(subject, got, expected, change)
        return held

    def _of_rows(self, name: str, rows: np.ndarray, array: np.ndarray) -> np.ndarray:
        return self._take(name, np.broadcast_to(array, self.whole[name].shape), rows) if array.ndim else array

    def _fail_bitwise(self, subject: str, got: np.ndarray, expected: np.ndarray, change: str) -> None:
        at = np.unravel_index(np.argmin(same_bits(got, expected)), got.shape)
        both = f"got {float(got[at])!r}, in the original batch it is {float(expected[at])!r}"
        arrays = {"got": got, "expected": expected, "allowed": np.zeros(got.shape)}
        headline = f"{subject} is not the same bit for bit {change}"
        self.builder.add(
            self.point, headline, f"at {list(map(int, at))}: {both}", kind=f"{subject} (bitwise)", arrays=arrays
        )


def _same_draws(got: np.ndarray, expected: np.ndarray) -> bool:
    """Other draws would scatter the two. The same ones leave them on one straight line."""
    return bool(
        np.corrcoef(got.ravel(), expected.ravel())[0, 1] > 1 - _ON_A_LINE and (got == 0).sum() == (expected == 0).sum()
    )
