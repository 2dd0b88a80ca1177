"""All the gradients of one point.

A finer backward, where there is one, is probed first: on many targets at once, since its bound is tight. Once it has
passed, the layer's gradient is held to it element by element. Otherwise the layer's own backward is probed.
"""

import functools
from collections.abc import Callable

import numpy as np

from notebook_harness.core.result import Comparison
from notebook_harness.core.runner import ContractError
from notebook_harness.judging import columns, excuses
from notebook_harness.judging.backward import Backward
from notebook_harness.judging.bounds import bound
from notebook_harness.judging.compare import EXACT, Bound, Compared, compare
from notebook_harness.judging.gradients import directions, kinks, misses, surrogates
from notebook_harness.judging.gradients.misses import Miss
from notebook_harness.judging.gradients.probes import Probe, Prober
from notebook_harness.judging.gradients.readings import Reader, Reading, least_error
from notebook_harness.judging.point import Point, same_shapes
from notebook_harness.judging.results import ResultBuilder
from notebook_harness.numerics.floats import EPS32, all_finite, finite, largest, norm, wide
from notebook_harness.numerics.tolerance import Arrays

#: A result within this factor of the largest number may have overflowed on its way.
HEADROOM = 16
#: A one-sided probe counts only if it would show a fault of this relative size.
_SHARP_GLANCE = 1e-3
_PLOTTED = 4
#: So many elements that aren't finite are traced to the outputs, after a step of this share of the target's spread.
_TRACED, _STEP = 8, 1 / 8
_SURROGATE_GIVES = "the reference's backward, which is a surrogate, gives"
_FINER_GIVES = "the float64 backward, which matches finite differences, gives"


class GradientChecker:
    def __init__(self, backward: Backward, builder: ResultBuilder) -> None:
        self.backward, self.point, self.builder = backward, backward.point, builder
        self.prober = Prober(backward)
        self.own = Reader(self.prober, finer=False)
        #: The targets that were compared, and whether a comparison could tell the gradient from zero.
        self.seen: dict[str, bool] = {}
        #: Per target, (expected, got) pairs to plot.
        self.plotted: dict[str, list[tuple[float, float]]] = {}
        #: Per target, the outputs that some probe found on a kink.
        self._on_kinks: dict[str, np.ndarray] = {}
        self._surrogates: set[str] = set()

    def stays_finite(self) -> None:
        """All that is asked on zeros, where most functions have a kink or are very steep."""
        for target, gradient in self.backward.gradients.items():
            if gradient.shape == self.point.arrays[target].shape and self._is_finite_where_it_should_be(target):
                same = compare(gradient, gradient, EXACT, self.point.case.id, f"the gradient of {target}, as finite")
                self.builder.comparisons += [same.record] if self.point.spec.case or self.point.spec.cases else []

    def run(self) -> None:
        point, backward = self.point, self.backward
        for target, gradient in backward.gradients.items():
            if gradient.shape != (shape := point.arrays[target].shape):
                raise ContractError(
                    f"the gradient of {target} has shape {gradient.shape}, but {target} has shape {shape}"
                )
        targets = [target for target in backward.targets if self._is_finite_where_it_should_be(target)]
        targets = [target for target in targets if not self._lacks_a_surrogate(target)]
        # Differences that are no finer than the tested dtype can't vouch for another backward.
        has_finer = self.prober.form.eps < max(EPS32, point.arithmetic.eps) and backward.finer
        if has_finer and backward.finer and not (backward.finer.is_own and point.case.dtype == "float64"):
            finer = Reader(self.prober, finer=True)
            for group in directions.groups(finer, targets):
                self._through_the_finer(finer, group)
        else:
            for target in targets:
                self._directly(target)
        # Half precision has so few values that drawn ones hit a kink too.
        hits_kinks = self._may_sit_on_kinks or "16" in point.case.dtype
        for target in filter(self._on_kinks.__contains__, targets if hits_kinks else ()):
            if target not in self._surrogates:
                self._between_the_slopes(target)

    def _is_finite_where_it_should_be(self, target: str) -> bool:
        """Even on a kink, a gradient must be finite. Elements that the reference excuses are left out of all probes."""
        gradient, prober = self.backward.gradients.get(target), self.prober
        if gradient is None or all_finite(gradient):
            return True
        broken = ~np.isfinite(wide(gradient))
        if not self._may_be_infinite(target, broken):
            misses.report(Miss(self.own, target), self.builder)
            return False
        prober.fixed[target] = prober.fixed.get(target, False) | broken
        self.builder.excuse(excuses.NOT_FINITE, self.point.case, int(broken.sum()), mostly=2 * broken.mean() > 1)
        return not broken.all()

    def _may_be_infinite(self, target: str, broken: np.ndarray) -> bool:
        point, prober = self.point, self.prober
        if np.isnan(prober.y).any():
            return True
        if np.isinf(prober.y).any() and self._follow_from_infinite_outputs(target, broken):
            return True
        if point.has_independent_reference and point.reference and point.reference.runner.source.has_backward():
            theirs = point.reference.runner.gradients(point.reference.arrays, self.backward.upstream).get(target)
            if theirs is not None and not (broken := broken & np.isfinite(wide(theirs))).any():
                return True
        along = prober.direction(target, point.case.rng("overflow")) * broken
        slope = prober.slope({target: along})
        return (
            norm(prober.upstream * slope.value)
            > prober.spreads[target] * largest(self.backward.gradients[target].dtype) / HEADROOM
        )

    def _follow_from_infinite_outputs(self, target: str, broken: np.ndarray) -> bool:
        """Each of a few is set to NaN, which must reach such an output of the reference.

        A masked logit is infinite whatever the target holds, so it excuses nothing that finite outputs depend on too.
        """
        point, prober, rng = self.point, self.prober, self.point.case.rng("broken")
        form, infinite = prober.form, np.isinf(prober.y)

        def outputs_at(x: np.ndarray) -> np.ndarray:
            found = form.at({**form.arrays, target: x.astype(form.arrays[target].dtype)})
            return prober.flat(found) if same_shapes(found, form.outputs) else np.full(prober.y.shape, np.nan)

        moved = outputs_at(np.asarray(finite(form.arrays[target]) + _STEP * prober.direction(target, rng)))
        are_masked = point.case.values != "infinite" and np.array_equal(moved[infinite], prober.y[infinite])
        for index in rng.permutation(np.flatnonzero(broken))[:_TRACED]:
            (x := form.arrays[target].copy()).flat[index] = np.nan
            reached = np.isnan(outputs_at(x))
            if not reached[infinite].any() or (are_masked and reached[~infinite].any()):
                return False
        return True

    def _through_the_finer(self, finer: Reader, group: list[str]) -> None:
        failed = self._probe(finer, group)
        if failed and len(group) > 1:
            self._through_the_finer(finer, group[: len(group) // 2])
            self._through_the_finer(finer, group[len(group) // 2 :])
            return
        for target in group:
            if not (failed := failed or self._probe_columns(finer, target)):
                self._by_elements(finer, target)
            elif self._is_the_layers_fault(*failed):
                self._report(Miss(finer, target, *failed))
            else:
                self._directly(target)
            failed = None

    def _is_the_layers_fault(self, probe: Probe, reading: Reading) -> bool:
        """Its float64 backward is, if it is finite and fits no forward: neither the reference's, nor its own."""
        finer = self.backward.finer
        if not (finer and finer.is_own and np.isfinite(reading.analytic)):
            return False
        if finer.form is self.prober.form:
            return True
        own = Prober(self.backward, finer.form)
        return not Reader(own, finer=True).settle(own.probe(probe.directions))[1].holds

    def _directly(self, target: str) -> None:
        if failed := self._probe(self.own, [target]) or self._probe_columns(self.own, target):
            self._report(Miss(self.own, target, *failed))

    def _report(self, miss: Miss) -> None:
        if not self._is_held_to_a_surrogate(miss.target):
            misses.report(miss, self.builder)

    @functools.cached_property
    def _trusting(self) -> Backward:
        return Backward(self.point, self.backward.upstream, trusts_the_reference=True)

    def _against_the_references(self, target: str) -> Compared | None:
        """None unless an independent reference has a backward that gives this gradient."""
        point = self.point
        if point.spec.reference is None or not (point.reference and point.reference.runner.source.has_backward()):
            return None
        if not (finer := self._trusting.finer) or (expected := finer.gradients.get(target)) is None:
            return None
        got = self.backward.gradients.get(target, np.zeros_like(expected))
        limit = bound(point, target, self._trusting) if target in self.backward.gradients else EXACT
        return compare(got, expected, limit, point.case.id, f"the gradient of {target}")

    def _lacks_a_surrogate(self, target: str) -> bool:
        """A layer that leaves out its reference's surrogate gives the true derivative, so no probe would fail it."""
        point = self.point
        is_plain = point.has_ordinary_values and point.case.sizes == point.copies.plainest.sizes
        compared = self._against_the_references(target) if is_plain or point.spec.case else None
        return bool(
            compared and not compared.ok and all_finite(compared.expected) and self._is_held_to_a_surrogate(target)
        )

    def _is_held_to_a_surrogate(self, target: str) -> bool:
        """Where the reference's own backward misses its finite differences on purpose, it is the standard."""
        point = self.point
        if not (surrogates.is_deliberate(point) and (compared := self._against_the_references(target))):
            return False
        reader = Reader(Prober(self._trusting), finer=True)
        if all(reader.settle(probe)[1].holds for probe in directions.probes(reader, [target])):
            return False
        self.builder.keep(point, compared, _SURROGATE_GIVES, kind=f"{target} wrong", verb="backward gave")
        self.builder.excuse(excuses.SURROGATE, point.case)
        self.seen[target] = True
        self._surrogates.add(target)
        return True

    def _probe(self, reader: Reader, group: list[str]) -> tuple[Probe, Reading] | None:
        """The first reading that fails."""
        settled = self._glance(reader, group)
        for probe in () if settled else directions.probes(reader, group):
            if (kinked := probe.slope.kinked).any():
                self._on_kinks |= {target: self._on_kinks.get(target, False) | kinked for target in group}
            if probe.slope.smooth.any():
                settled.append(reader.settle(probe))
                if not settled[-1][1].holds:
                    return settled[-1]
        self._record(reader, group, settled)
        return None

    def _glance(self, reader: Reader, group: list[str]) -> list[tuple[Probe, Reading]]:
        if self.point.effort.thorough or not reader.is_finer or self.prober.form.eps >= EPS32:
            return []
        probe = self.prober.glance(directions.random_directions(reader, group, 0))
        size = norm(probe.upstream * probe.slope.value)
        reading = reader.read(probe)
        return [(probe, reading)] if reading.holds and reading.allowed < _SHARP_GLANCE * size else []

    def _probe_columns(self, reader: Reader, target: str) -> tuple[Probe, Reading] | None:
        point = self.point
        plain = point.has_ordinary_values and point.case.sizes == point.copies.plainest.sizes
        wanted = plain and point.effort.thorough and target in reader.gradients
        for probe in directions.small_columns(reader, target) if wanted else ():
            if not probe.upstream.any():
                continue
            if not (settled := reader.settle(probe))[1].holds:
                return settled
            # Coarse differences allow for the rounding of the whole array, which this column needn't have.
            if self.prober.form.eps >= EPS32 and (
                reading := reader.steady_miss(own := self.prober.at_its_own_size(probe))
            ):
                return own, reading
        return None

    def _record(self, reader: Reader, group: list[str], settled: list[tuple[Probe, Reading]]) -> None:
        case = self.point.case
        counts = [int(probe.slope.kinked.sum()) for probe, _ in settled] or [self.prober.y.size]
        # The probe that keeps ties leaves zeros where they are, and so doesn't get past a kink at zero.
        has_zeros = self.point.tied and not all(wide(self.point.arrays[target]).all() for target in group)
        if on_kinks := (max if has_zeros else min)(counts):
            self.builder.excuse(excuses.KINK, case, on_kinks, mostly=2 * min(counts) > self.prober.y.size)
        if not settled:
            return
        if any(reading.cancels for _, reading in settled):
            self.builder.excuse(excuses.CANCELLING, case, mostly=True)
        others = f" with {len(group) - 1} more" if group[1:] else ""
        subject = f"the gradient of {group[0]}{others}, probed" + (" in float64" if reader.is_finer else "")
        got, expected, allowed = np.array([(r.analytic, r.numeric, r.allowed) for _, r in settled]).T
        stats = compare(got, expected, Bound(allowed.copy)).record.stats
        whole, single = reader.sensitivity(settled)
        measured = self.point.effort.measures_first
        self.builder.comparisons.append(Comparison(case.id, subject, stats, whole, 0, single if measured else None))
        for target in group:
            self.seen[target] = self.seen.get(target, False) or (whole or 0) < 1
        for probe, reading in settled if not reader.is_finer else ():
            if length := norm(probe.directions[group[0]]):
                self.plotted.setdefault(group[0], []).append((reading.numeric / length, reading.analytic / length))

    def _by_elements(self, finer: Reader, target: str) -> None:
        backward, point = self.backward, self.point
        got, expected = backward.gradients.get(target), finer.gradients.get(target)
        if got is None or expected is None or not (all_finite(expected) or target in self.prober.fixed):
            self._directly(target)
            return
        compared = self._compare(backward, target)
        if not compared.ok and target in self._on_kinks and self._may_sit_on_kinks:
            # Two backwards may each be right on a kink, and differ.
            backward = backward.with_upstream(self.prober.shaped(self.prober.upstream * ~self._on_kinks[target]))
            compared = self._compare(backward, target) if backward.finer else compared
            if compared.ok and point.tied:
                self._directly(target)
        upstream = {f"upstream of {name}": u for name, u in backward.upstream.items()}
        self.builder.keep(point, compared, _FINER_GIVES, kind=f"{target} wrong", verb="backward gave", arrays=upstream)
        self.seen[target] = self.seen.get(target, False) or not compared.record.is_blind
        some = slice(None, None, got.size // _PLOTTED + 1)
        self.plotted.setdefault(target, []).extend(
            zip(finite(expected.flat[some]), finite(got.flat[some]), strict=True)
        )

    def _compare(self, backward: Backward, target: str) -> Compared:
        assert backward.finer
        point, got, expected = self.point, backward.gradients[target], backward.finer.gradients[target]
        limit = bound(point, target, backward)
        if (fixed := self.prober.fixed.get(target)) is not None and not (backward.finer.is_own and all_finite(got)):
            expected = np.where(fixed, wide(got), expected)

        def under(limit: Bound) -> Compared:
            return compare(got, expected, limit, point.case.id, f"the gradient of {target}")

        def nearby(near: Point, nudge: Callable[[Arrays], Arrays]) -> tuple[np.ndarray, np.ndarray] | None:
            other = Backward(near, nudge(backward.upstream)) if near.float64_copy or near.reference else None
            return (other.gradients[target], other.finer.gradients[target]) if other and other.finer else None

        compared = under(limit)
        if compared.ok and {excuses.CANCELLING, excuses.STEEP} & set(compared.excused):
            # Terms that cancel leave noise. An error that stays the same nearby is the formula's.
            strict, values = under(limit.without(excuses.CANCELLING).without(excuses.STEEP)), finite(got)
            suspects = strict.ratios() > 1
            if 2 * columns.steady(point, nearby, values, values - finite(expected), suspects).sum() > suspects.sum():
                return strict
        return columns.with_small_columns(point, target, compared, nearby, least_error(backward, point.arithmetic))

    @property
    def _may_sit_on_kinks(self) -> bool:
        """Other values come near one, but hit it by chance alone."""
        return self.point.tied or self.point.case.values == "example"

    def _between_the_slopes(self, target: str) -> None:
        """Kinks whose conventions differ can meet in one output, so a miss counts once one element confirms it."""
        if any(f.case == self.point.case.id and f.kind == f"{target} wrong" for f in self.builder.findings):
            return
        for probe, reading, several in kinks.misses_on_kinks(self.own, target):
            miss = Miss(self.own, target, probe, reading, on_a_kink=True)
            if not (compared := miss.elements()).ok or several:
                if not self._is_held_to_a_surrogate(target):
                    misses.report(miss, self.builder, compared)
                return
