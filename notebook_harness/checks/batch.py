"""The `batch` check."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from notebook_harness.checks.batch_axes import BatchAxes
from notebook_harness.checks.evidence import EXACT, Evidence, bound_on, spoken
from notebook_harness.checks.sample import Sample
from notebook_harness.checks.trial import Trial
from notebook_harness.core import values
from notebook_harness.core.inputs import BATCH
from notebook_harness.core.result import Finding, Result, Status
from notebook_harness.numerics.floats import as_type, identical, same_bits, wide
from notebook_harness.numerics.tolerance import Arrays, nudged

_SLIGHT = 2.0**-14
_DECLARE = 'If there is a batch axis, name it "batch" in the input shapes. If there is none, pass batched=False.'


def check_batch(trial: Trial) -> Result:
    """A sample's output and input gradient don't depend on its neighbours, its position or how the
    batch is split, and weight gradients add up over the splits."""
    evidence = Evidence(trial, "batch")
    if not trial.spec.batched:
        return evidence.skip("the layer has no batch axis")
    inexact: list[tuple[int, str]] = []
    per_sample = False
    for sample in trial.samples:
        before = len(evidence.findings)
        with evidence.watching(sample):
            if sample.outputs and sample.batch_size:
                inexact += (batch := _Batch(sample, evidence)).examine()
                per_sample = per_sample or batch.has_samples
        if BATCH not in sample.spec.size_names:
            evidence.findings[before:] = [_under_a_guess(f, sample) for f in evidence.findings[before:]]
    if trial.samples and not evidence.comparisons:
        evidence.unverified.append("batch: no case has two samples to set against each other")
        return evidence.skip("the inputs have no axis that could be a batch, or allow only one sample")
    bits = f"within rounding, but not bit for bit: {min(inexact)[1]}" if inexact else "bit for bit"
    claim = "samples are independent" if per_sample else "the order of the samples doesn't matter"
    return evidence.conclude(f"{claim} on {evidence.cases_compared()}, {bits}")


def _under_a_guess(finding: Finding, sample: Sample) -> Finding:
    """Mixing along an axis that was only guessed to be the batch may be the layer's very purpose."""
    known = any(known.covers(sample.case, str(finding)) for known in sample.spec.known.get("batch", ()))
    if (
        "outputs" not in vars(sample)
        or finding.kind.endswith("(bitwise)")
        or (known and finding.status == Status.FAILED)
    ):
        return finding
    headline = f"taking axis {next(iter(sample.batch_axes.values()))[0]} as the batch, {finding.headline}"
    return replace(finding, status=Status.INCOMPLETE, headline=headline, details=(*finding.details, _DECLARE))


class _Batch:
    """One sample's batch, run again in other arrangements."""

    def __init__(self, sample: Sample, evidence: Evidence) -> None:
        self.evidence, self.axes = evidence, BatchAxes(sample)
        self.size, self.rows = self.axes.size, np.arange(self.axes.size)
        self.inexact: list[tuple[int, str]] = []
        # Element by element, a gradient has a known tolerance on standard-normal values only.
        self.with_gradients = sample.spec.bitwise or sample.case.values == "normal"
        shared = [name for name in sample.upstream if len(self.axes[name]) != 1]
        #: Under an output such as a mean loss, every gradient depends on every sample, so that output gets no upstream.
        self.gradients_per_sample = len(shared) < len(sample.upstream)
        silenced = {name: 0 * sample.upstream[name] for name in shared if self.gradients_per_sample}
        self.sample = sample.varied(upstream=silenced) if silenced else sample
        self.has_samples = any(self.axes[name] for name in sample.outputs)
        self.whole = {**sample.outputs, **(self.sample.gradients if self.with_gradients else {})}

    def examine(self) -> list[tuple[int, str]]:
        """Gives the batch size, and a description, of each run whose bits differed."""
        for name in self.sample.outputs:
            if not self.axes[name]:
                why = "has no batch axis, so only the order of the samples was tested"
                self.evidence.unverified.append(f"batch: {spoken(self.sample, name)} {why}")
        if self.size == 1:
            if self.axes.other_size and not self.sample.is_random:
                self._rearranged(
                    np.zeros(self.axes.other_size, int), f"when its sample is one of {self.axes.other_size}"
                )
            return self.inexact
        held = self._with_other_neighbours()
        if self.sample.is_random:
            self.evidence.unverified.append(
                "batch: a random layer's samples can't be moved or split, only given new neighbours"
            )
        elif held and self._rearranged(self._shuffle(), "when the samples are reordered", reordered=True):
            self._split()
        return self.inexact

    def _is_per_sample(self, name: str) -> bool:
        return bool(self.axes[name]) and (name in self.sample.outputs or self.gradients_per_sample)

    def _run(self, point: Arrays, rows: np.ndarray) -> dict[str, np.ndarray]:
        results = self.sample.subject.forward(point)
        if self.with_gradients and self.sample.gradients:
            upstream = {name: self.axes.take(name, u, rows) for name, u in self.sample.upstream.items()}
            if all(results[name].shape == u.shape for name, u in upstream.items()):
                results |= self.sample.subject.gradients(point, upstream)
        return results

    def _shuffle(self) -> np.ndarray:
        order = self.sample.case.rng("batch order").permutation(self.size)
        return np.roll(order, 1)[np.argsort(order)]  # one cycle, so every sample moves

    def _neighbours(self) -> Iterator[Arrays]:
        """Inputs to take new neighbours from. Loud ones show a small leak."""
        case, spec = self.sample.case, self.sample.spec
        for kind in ("scale100" if "16" not in case.dtype else "scale10",) * (case.values == "normal") + (case.values,):
            drawn = values.draw_inputs(spec, replace(case, values=kind), "neighbours")
            rolled = {name: np.roll(drawn[name], 1, axes) for name, axes in self.sample.batch_axes.items()}
            yield {name: as_type(array, self.sample.inputs[name].dtype) for name, array in rolled.items()}

    def _with_other_neighbours(self) -> bool:
        if not self.has_samples:
            return True
        kept = self.sample.case.rng("kept").permutation(self.size)[: self.size // 2]
        for others in self._neighbours():
            inputs = dict(self.sample.inputs)
            for name, axes in self.sample.batch_axes.items():
                keep = np.ones(inputs[name].shape, bool)
                for axis in axes:
                    np.moveaxis(keep, axis, 0)[np.delete(self.rows, kept)] = False
                inputs[name] = np.where(keep, inputs[name], others[name])
            if not self.sample.varied(inputs).outside_domain:
                results = self._run({**self.sample.point, **inputs}, self.rows)
                mine = {n: self.axes.take(n, r, kept) for n, r in results.items() if self._is_per_sample(n)}
                if self.sample.is_random and self._only_the_draws_moved(inputs, mine, kept):
                    self.evidence.unverified.append("batch: which random numbers a sample gets depends on the others")
                    return True
                return self._compare(mine, kept, "when the other samples in the batch change", self.size)
        return True

    def _only_the_draws_moved(self, inputs: Arrays, mine: Arrays, kept: np.ndarray) -> bool:
        """A layer that draws only for some elements, as RReLU does, shifts its stream with the neighbours. Unlike a
        leak, that doesn't follow a slight change in them."""
        names = [name for name in self.sample.outputs if name in mine]
        if all(identical(mine[name], self.axes.take(name, self.whole[name], kept)) for name in names):
            return False
        step, rng = max(_SLIGHT, 2 * self.sample.arithmetic.eps), self.sample.case.rng("slight")
        slightly = {
            n: np.where(inputs[n] == self.sample.inputs[n], inputs[n], x) for n, x in nudged(inputs, step, rng).items()
        }
        again = self.sample.subject.forward({**self.sample.point, **slightly})
        moved = any(not identical(slightly[name], inputs[name]) for name in inputs)
        return moved and all(identical(mine[name], self.axes.take(name, again[name], kept)) for name in names)

    def _rearranged(self, rows: np.ndarray, change: str, reordered: bool = False) -> bool:
        results = self._run(self.axes.point(rows), rows)
        chosen = {name: result for name, result in results.items() if reordered or self._is_per_sample(name)}
        return self._compare(chosen, rows, change, len(rows))

    def _split(self) -> None:
        if not self.has_samples:
            return
        splits = (np.split(self.rows, sorted(set(cuts))) for cuts in self._cuts())
        pieces = next((p for p in splits if all(len(rows) and self.axes.allows(len(rows)) for rows in p)), [])
        summed = [name for name in self.whole if name not in self.sample.outputs and not self.axes[name]]
        totals = {name: np.zeros(self.whole[name].shape) for name in summed}
        for rows in pieces:
            try:
                results = self._run(self.axes.point(rows), rows)
            except Exception as error:
                layer = self.sample.subject.layer
                if "batch" in layer.known_failures() and layer.is_refusal(error):  # batch norm, on one sample
                    self.evidence.notes.append(f"A batch of {len(rows)} is refused: {error}")
                    return
                raise
            mine = {name: result for name, result in results.items() if self._is_per_sample(name)}
            if not self._compare(mine, rows, f"when a batch of {self.size} is split to {len(rows)}", len(rows)):
                return
            totals = {name: total + wide(results.get(name, 0)) for name, total in totals.items()}
        for name in totals if pieces and self.gradients_per_sample and self.sample.case.values == "normal" else ():
            subject, bound = spoken(self.sample, name), bound_on(self.sample, name, 1 + len(pieces))
            headline = "{subject} is not the sum over a split batch"
            self.evidence.compare(
                self.sample, subject, self.whole[name], totals[name], bound, "the parts add up to", headline
            )

    def _cuts(self) -> Iterator[tuple[int, ...]]:
        if self.size > 2:
            yield 1, 1 + self.size // 2
        for step in (*self.sample.spec.allowed_sizes.get(BATCH, []), *range(1, self.size)):
            if 0 < step < self.size:
                yield (step,)
                yield from [tuple(range(step, self.size, step))] * (self.size <= 64 * step)

    def _compare(self, results: Arrays, rows: np.ndarray, change: str, batch_size: int) -> bool:
        held, sample = True, self.sample
        for name in filter(results.__contains__, self.whole):
            got, expected = results[name], self.axes.take(name, self.whole[name], rows)
            subject, same = spoken(sample, name), identical(got, expected)
            # A sum over samples, such as a weight gradient, is bound to change with their order.
            exact = sample.spec.bitwise and bool(self.axes[name])
            bound = bound_on(sample, name, 2).mapped(functools.partial(self.axes.take, name, rows=rows))
            if same and exact:
                self.evidence.record_identical(sample, subject, expected, EXACT)
            elif name in sample.outputs or sample.case.values == "normal":
                headline = "{subject} changes " + ("when the batch is split" if "split" in change else change)
                source = f"in the original batch of {self.size} it is"
                held = self.evidence.compare(sample, subject, got, expected, bound, source, headline) and held
            if held and self.axes[name] and not same:
                self.inexact.append((batch_size, f"{subject} changes {change} ({sample.case})"))
                if exact:
                    self._fail_bitwise(subject, got, expected, change)
        return held

    def _fail_bitwise(self, subject: str, got: np.ndarray, expected: np.ndarray, change: str) -> None:
        at = np.unravel_index(np.argmin(same_bits(got, expected)), got.shape)
        both = f"got {float(got[at])!r}, in the original batch it is {float(expected[at])!r}"
        values = f"at {[int(i) for i in at]}: {both}"
        headline = f"{subject} is not the same bit for bit {change}"
        self.evidence.add(
            self.sample, headline, values, kind=f"{subject} (bitwise)", arrays={"got": got, "expected": expected}
        )
