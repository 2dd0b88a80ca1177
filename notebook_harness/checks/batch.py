"""The `batch` check."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from notebook_harness.checks.evidence import Evidence, bound_on, spoken
from notebook_harness.checks.sample import Sample
from notebook_harness.checks.trial import Trial
from notebook_harness.core import values
from notebook_harness.core.inputs import BATCH
from notebook_harness.core.result import Finding, Result, Status
from notebook_harness.core.runner import ContractError
from notebook_harness.errors import IncompleteError
from notebook_harness.numerics.floats import as_type, identical, same_bits, wide
from notebook_harness.numerics.tolerance import Arrays

_DECLARE = 'If there is a batch axis, name it "batch" in the input shapes. If there is none, pass batched=False.'


def check_batch(trial: Trial) -> Result:
    """A sample's output and input gradient don't depend on its neighbours, its position or how the
    batch is split, and weight gradients add up over the splits."""
    evidence = Evidence(trial, "batch")
    if not trial.spec.batched:
        return evidence.skip("the layer has no batch axis")
    inexact: list[tuple[int, str]] = []
    for sample in trial.samples:
        before = len(evidence.findings)
        with evidence.watching(sample):
            if sample.outputs and sample.batch_size:
                inexact += _Batch(trial, sample, evidence).examine()
        if BATCH not in sample.spec.size_names:
            evidence.findings[before:] = [_under_a_guess(f, sample) for f in evidence.findings[before:]]
    if trial.samples and not evidence.comparisons:
        evidence.unverified.append("batch: no case has two samples to set against each other")
        return evidence.skip("the inputs have no axis that could be a batch, or allow only one sample")
    bits = f"within rounding, but not bit for bit: {min(inexact)[1]}" if inexact else "bit for bit"
    return evidence.conclude(f"samples are independent on {evidence.cases_compared()}, {bits}")


def _under_a_guess(finding: Finding, sample: Sample) -> Finding:
    """Mixing along an axis that was only guessed to be the batch may be the layer's very purpose."""
    if "outputs" not in vars(sample) or finding.kind.endswith("(bitwise)") or "batch" in sample.spec.known:
        return finding
    headline = f"taking axis 0 as the batch, {finding.headline}"
    return replace(finding, status=Status.INCOMPLETE, headline=headline, details=(*finding.details, _DECLARE))


class _Batch:
    """One sample's batch, run again in other arrangements."""

    def __init__(self, trial: Trial, sample: Sample, evidence: Evidence) -> None:
        self.trial, self.sample, self.evidence = trial, sample, evidence
        self.size = sample.batch_size or 0
        self.rows = np.arange(self.size)
        self.axes = dict(sample.batch_axes)
        self.inexact: list[tuple[int, str]] = []
        # Element by element, a gradient has a known tolerance on standard-normal values only.
        self.with_gradients = sample.spec.bitwise or sample.case.values == "normal"

    def examine(self) -> list[tuple[int, str]]:
        """Gives the batch size, and a description, of each run whose bits differed."""
        self._find_output_axes()
        per_sample = all(self.axes[name] for name in self.sample.outputs)
        self.whole = {**self.sample.outputs, **(self.sample.gradients if self.with_gradients else {})}
        if self.size == 1:
            self.rows = np.zeros(self._other_size() or 1, int)
            if len(self.rows) > 1 and per_sample and not self._is_random():
                self._rearranged(self.rows, f"when its sample is one of {len(self.rows)}")
            return self.inexact
        held = self._with_other_neighbours(per_sample)
        if self._is_random():
            self.evidence.unverified.append(
                "batch: a random layer's samples can't be moved or split, only given new neighbours"
            )
        elif held and self._rearranged(self._shuffle(), "when the samples are reordered", reordered=True):
            self._split(per_sample)
        return self.inexact

    def _allows(self, size: int) -> bool:
        name, axes = next(iter(self.sample.batch_axes.items()))
        item = self.sample.spec.arguments[name].shape[axes[0]]
        return self.sample.spec.allows({**self.sample.case.sizes, **({item: size} if isinstance(item, str) else {})})

    def _other_size(self) -> int | None:
        listed = self.sample.spec.allowed_sizes.get(BATCH, [])
        candidates = (*range(2, 10), *listed, 2 * self.size, 1)
        return next((size for size in candidates if size and size != self.size and self._allows(size)), None)

    def _take(self, name: str, array: np.ndarray, rows: np.ndarray) -> np.ndarray:
        for axis in self.axes.get(name, ()):
            array = np.take(array, rows, axis)
        return array

    def _point(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: self._take(name, array, rows) for name, array in self.sample.point.items()}

    def _find_output_axes(self) -> None:
        """An output's batch axes are those that follow the batch size."""
        other = self._other_size()
        resized = self.sample.subject.forward(self._point(np.arange(other) % self.size)) if other else {}
        for name, output in self.sample.outputs.items():
            if not other:
                self.axes[name] = (output.shape.index(self.size),) if self.size in output.shape else ()
                continue
            shapes = output.shape, resized[name].shape
            changed = [axis for axis, pair in enumerate(zip(*shapes, strict=False)) if pair[0] != pair[1]]
            seen = f"has shape {shapes[0]} for {self.size} sample(s) and {shapes[1]} for {other}"
            if len(shapes[0]) != len(shapes[1]):
                raise ContractError(f"{spoken(self.sample, name)} {seen}")
            if any((shapes[0][axis], shapes[1][axis]) != (self.size, other) for axis in changed):
                raise IncompleteError(f"{spoken(self.sample, name)} {seen}, so its samples can't be told apart")
            self.axes[name] = tuple(changed)

    def _is_random(self) -> bool:
        return self.sample.is_random

    def _run(self, point: Arrays, rows: np.ndarray) -> dict[str, np.ndarray]:
        results = self.sample.subject.forward(point)
        if self.with_gradients and self.sample.gradients:
            upstream = {name: self._take(name, u, rows) for name, u in self.sample.upstream.items()}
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

    def _with_other_neighbours(self, per_sample: bool) -> bool:
        kept = self.sample.case.rng("kept").permutation(self.size)[: self.size // 2]
        for others in self._neighbours():
            inputs = dict(self.sample.inputs)
            for name, axes in self.sample.batch_axes.items():
                keep = np.ones(inputs[name].shape, bool)
                for axis in axes:
                    np.moveaxis(keep, axis, 0)[~np.isin(self.rows, kept)] = False
                inputs[name] = np.where(keep, inputs[name], others[name])
            if not self.sample.varied(inputs).outside_domain:
                results = self._run({**self.sample.point, **inputs}, self.rows)
                mine = {n: self._take(n, r, kept) for n, r in results.items() if self._is_per_sample(n, per_sample)}
                return self._compare(mine, kept, "when the other samples in the batch change", self.size)
        return True

    def _is_per_sample(self, name: str, gradients_too: bool) -> bool:
        """Under an output without a batch axis, such as a mean loss, every gradient depends on every sample."""
        axes = self.axes.get(name, ())
        return bool(axes) if name in self.sample.outputs else bool(axes) and gradients_too and self._single_axes()

    def _single_axes(self) -> bool:
        return all(len(self.axes[name]) == 1 for name in self.sample.outputs)

    def _rearranged(self, rows: np.ndarray, change: str, reordered: bool = False) -> bool:
        results = self._run(self._point(rows), rows)
        chosen = {name: r for name, r in results.items() if reordered or self._is_per_sample(name, True)}
        return self._compare(chosen, rows, change, len(rows))

    def _split(self, per_sample: bool) -> None:
        if not per_sample:
            self.evidence.notes.append("An output without a batch axis can only be tested by reordering the samples.")
        splits = (np.split(self.rows, sorted(set(cuts))) for cuts in self._cuts())
        pieces = next((p for p in splits if all(len(rows) and self._allows(len(rows)) for rows in p)), [])
        totals: dict[str, np.ndarray] = {}
        for rows in pieces:
            results = self._run(self._point(rows), rows)
            mine = {name: result for name, result in results.items() if self._is_per_sample(name, per_sample)}
            if not self._compare(mine, rows, f"when a batch of {self.size} is split to {len(rows)}", len(rows)):
                return
            totals |= {
                n: totals.get(n, 0) + wide(r) for n, r in results.items() if n in self.whole and n not in self.axes
            }
        if per_sample and self._single_axes() and self.sample.case.values == "normal":
            for name, total in totals.items():
                bound, headline = (
                    bound_on(self.sample, name, 1 + len(pieces)),
                    "{subject} is not the sum over a split batch",
                )
                subject = spoken(self.sample, name)
                self.evidence.compare(
                    self.sample, subject, self.whole[name], total, bound, "the parts add up to", headline
                )

    def _cuts(self) -> Iterator[tuple[int, ...]]:
        if self.size > 2:
            yield 1, 1 + self.size // 2
        for step in (*self.sample.spec.allowed_sizes.get(BATCH, []), *range(1, self.size)):
            if 0 < step < self.size:
                yield (step,)
                yield from [tuple(range(step, self.size, step))] * (self.size <= 64 * step)

    def _compare(self, results: Arrays, rows: np.ndarray, change: str, batch_size: int) -> bool:
        held = True
        for name in filter(results.__contains__, self.whole):
            got, expected = results[name], self._take(name, self.whole[name], rows)
            subject, is_output = spoken(self.sample, name), name in self.sample.outputs
            bound = bound_on(self.sample, name, 2).mapped(functools.partial(self._take, name, rows=rows))
            if is_output or self.sample.case.values == "normal" or identical(got, expected):
                headline = "{subject} changes " + ("when the batch is split" if "split" in change else change)
                source = f"in the original batch of {self.size} it is"
                held = (
                    self.evidence.compare_twins(self.sample, subject, got, expected, bound, source, headline) and held
                )
            # A sum over samples, such as a weight gradient, is bound to change with their order.
            if held and self.axes.get(name) and not identical(got, expected):
                self.inexact.append((batch_size, f"{subject} changes {change} ({self.sample.case})"))
                if self.sample.spec.bitwise:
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
