"""A case made concrete: its arrays, the layer's answers, the expected ones and the error allowed."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from notebook_harness.checks.oracle import Oracle
from notebook_harness.checks.runners import Runners
from notebook_harness.core import sweep, values
from notebook_harness.core.case import Case
from notebook_harness.core.inputs import BATCH
from notebook_harness.core.runner import Runner, weight_name
from notebook_harness.core.spec import Spec
from notebook_harness.numerics import floats, tolerance
from notebook_harness.numerics.differences import random_signed
from notebook_harness.numerics.floats import EPS32, EPS64, as_type, identical, is_float, rms, wide
from notebook_harness.numerics.tolerance import Arithmetic, Arrays, Function

#: An output's typical size is taken over at least this many elements, in at most so many draws.
_TYPICAL_ELEMENTS, _TYPICAL_DRAWS = 32, 8
#: In the layer's own dtype, a nudge of one epsilon would often be rounded away.
_OWN_DTYPE_STEP = 4
#: Where sizes allow a longer sum than this, a call is spent on finding the results that come from a short one.
_MEASURED_TERMS = 5000
#: Measured noise may widen a bound only this far.
_NOISE_LIMIT = 100
_RESEEDS = 8


class Sample:
    """Everything is computed when first asked for, and then shared by the checks. Don't write to its arrays."""

    def __init__(
        self,
        spec: Spec,
        case: Case,
        oracle: Oracle | None,
        inputs: Arrays | None = None,
        runners: Runners | None = None,
    ) -> None:
        self.spec, self.case, self.oracle = spec, case, oracle
        self.inputs = dict(values.draw_inputs(spec, case) if inputs is None else inputs)
        #: Errors on equal values are alike, and so don't cancel.
        self.tied = case.values == "ties"
        self.runners = runners or Runners(spec, oracle)
        self.subject = self.runners.subject(case)
        self.point = {**self.inputs, **self.subject.weights}

    def varied(self, inputs: Arrays | None = None, upstream: Arrays | None = None, tied: bool = False) -> "Sample":
        """This case and this copy of the layer, with some inputs or upstream gradients replaced."""
        other = object.__new__(Sample)
        shared = ["spec", "case", "oracle", "runners", "subject", "_oracle_runner"]
        shared += [] if inputs else ["outputs", "_consulted", "typical", "allowed", "is_random"]
        vars(other).update({name: vars(self)[name] for name in shared if name in vars(self)})
        other.inputs, other.point = {**self.inputs, **(inputs or {})}, {**self.point, **(inputs or {})}
        other.tied = self.tied or tied
        if upstream:
            other.upstream = {**self.upstream, **upstream}
        return other

    @property
    def size(self) -> int:
        return sum(array.size for array in self.inputs.values())

    @property
    def has_ordinary_values(self) -> bool:
        """Element by element, a gradient has a known tolerance only on these."""
        return self.case.values in ("normal", "example")

    @cached_property
    def outputs(self) -> dict[str, np.ndarray]:
        return self.subject.forward(self.point)

    @cached_property
    def is_random(self) -> bool:
        """By design, that is: another seed gives other outputs, and the same seed the same."""

        def repeats(seed: int) -> bool:
            again = self.subject.on(self.subject.layer, seed).forward(self.point)
            return all(identical(again[name], output) for name, output in self.outputs.items())

        if not self.runners.is_random:
            # A mask over a few samples may well come out the same again, so the first sample tries several seeds.
            seeds = range(1, 1 + (_RESEEDS if self.runners.is_random is None else 1))
            self.runners.is_random = not all(repeats(self.case.seed + n) for n in seeds) and repeats(self.case.seed)
        return self.runners.is_random

    @cached_property
    def _oracle_runner(self) -> Runner:
        return self.runners.oracle_runner(self.case)

    @property
    def oracle_error(self) -> BaseException | None:
        return self._consulted if isinstance(self._consulted, BaseException) else None

    @cached_property
    def _consulted(self) -> tuple[Runner, dict[str, np.ndarray]] | BaseException | None:
        if self.oracle is None:
            return None
        try:
            return self._oracle_runner, self._oracle_runner.forward(self._widened(self.inputs))
        except (Exception, SystemExit) as error:
            return error

    @property
    def expected(self) -> dict[str, np.ndarray] | None:
        """The float64 form's outputs, if there is one and it ran."""
        return self._consulted[1] if isinstance(self._consulted, tuple) else None

    @cached_property
    def outside_domain(self) -> str:
        """Why this case says nothing about the layer; empty if it does."""
        if (error := self.oracle_error) and self.oracle and self.oracle.defines_domain:
            return f"the reference raised {type(error).__name__}: {error}".partition("\n")[0]
        outputs = [output for output in (self.expected or {}).values() if is_float(output.dtype) and output.size]
        if any(np.abs(floats.finite(output)).max() > floats.largest(self.case.dtype) for output in outputs):
            return f"the right answer overflows {self.case.dtype}"
        if self.case.values == "example" or not all(np.isfinite(wide(x)).all() for x in self.inputs.values()):
            return ""
        # NaN and infinity must be matched, as in log(−1) or a causal mask. From extreme values they are
        # more likely the reference's own overflow.
        usable = [np.isfinite(output) for output in outputs]
        extreme = self.case.values.startswith(("offset", "scale"))
        if any(argument.example is not None for argument in self.spec.arguments.values()):  # no range is known
            extreme = self.case.values != "normal" or any(np.isnan(output).any() for output in outputs)
        invalid = not all(map(np.all, usable)) if extreme else usable and not any(map(np.any, usable))
        return "the reference is not finite" if invalid else ""

    # The ruler is what tolerances and finite differences are measured on: the float64 form if
    # there is one, else the layer itself.

    @property
    def ruler(self) -> Runner:
        return self._consulted[0] if isinstance(self._consulted, tuple) else self.subject

    @property
    def ruler_eps(self) -> float:
        return self.oracle.eps if self.oracle and self.expected is not None else self.arithmetic.eps

    @cached_property
    def ruler_point(self) -> dict[str, np.ndarray]:
        return self.point if self.expected is None else {**self._widened(self.inputs), **self.ruler.weights}

    @property
    def ruler_outputs(self) -> dict[str, np.ndarray]:
        return self.outputs if self.expected is None else self.expected

    def _widened(self, arrays: Arrays) -> dict[str, np.ndarray]:
        return self.oracle.widened(arrays) if self.oracle else dict(arrays)

    @cached_property
    def arithmetic(self) -> Arithmetic:
        eps = max(floats.epsilon(self.case.dtype), floats.PRECISIONS.get(self.spec.precision or "", 0))
        eps = max(eps, self.oracle.eps if self.oracle else 0)
        return Arithmetic(eps, floats.smallest_normal(self.case.dtype), self.spec.tolerance)

    @cached_property
    def batch_axes(self) -> dict[str, tuple[int, ...]]:
        """By input: the axes named "batch", or else the layer's guess."""
        shapes = {name: argument.shape for name, argument in self.spec.arguments.items()}
        if BATCH in self.spec.size_names:
            found = {name: tuple(i for i, item in enumerate(shape) if item == BATCH) for name, shape in shapes.items()}
            return {name: axes for name, axes in found.items() if axes}
        names: dict[int | str, str] = dict(zip(self.spec.keywords or range(len(shapes)), shapes, strict=True))
        guess = self.subject.layer.guess_batch_axes({key: self.inputs[name].shape for key, name in names.items()})
        first = next((shapes[names[key]][axis] for key, axis in guess.items()), None)
        same = {names[key]: axis for key, axis in guess.items() if shapes[names[key]][axis] == first}
        return {name: (axis,) for name, axis in same.items() if self.spec.batched}

    @property
    def batch_size(self) -> int | None:
        return next((self.inputs[name].shape[axes[0]] for name, axes in self.batch_axes.items()), None)

    def terms(self, result: np.ndarray, sources: Arrays) -> int:
        """A bound on the length of the longest sum that makes `result` out of `sources`."""
        per_sample = self.batch_size is not None and self.batch_size in result.shape
        counts = [1]
        for name, array in sources.items():
            has_rows = name not in self.inputs or name in self.batch_axes or array.ndim > 1
            rows = (self.batch_size if name in self.batch_axes else next(iter(array.shape), 1)) or 1
            counts += [*array.shape, array.size // rows if per_sample and has_rows else array.size]
        return max(counts)

    @cached_property
    def typical(self) -> dict[str, float]:
        """Each output's size on standard-normal inputs."""
        here, normal = self.ruler_outputs, replace(self.case, values="normal")
        smallest = min(output.size for output in here.values()) or _TYPICAL_ELEMENTS
        draws = [here] if self.case.values == "normal" else []
        for number in range(len(draws), min(math.ceil(_TYPICAL_ELEMENTS / smallest), _TYPICAL_DRAWS)):
            inputs = values.draw_inputs(self.spec, normal, f"typical {number}")
            point = inputs if self.expected is None else self._widened(inputs)
            draws.append({**here, **tolerance.attempt(self.ruler.forward, point)})
        return {name: rms([rms(draw[name]) for draw in draws]) for name in here}

    @cached_property
    def input_scale(self) -> float:
        return max((rms(array) for array in self.inputs.values() if is_float(array.dtype)), default=1.0)

    @cached_property
    def allowed(self) -> dict[str, np.ndarray]:
        """The error that each output may have."""
        floors = {name: size * min(1.0, self.input_scale) for name, size in self.typical.items()}
        exact = self.expected is not None
        return self._allowed(self.ruler.forward, self.ruler_point, self.ruler_outputs, floors, self.point, exact)

    def _allowed(
        self, function: Function, point: Arrays, results: Arrays, floors: dict[str, float], sources: Arrays, exact: bool
    ) -> dict[str, np.ndarray]:
        step = self.arithmetic.eps * (1 if exact and self.ruler_eps < self.arithmetic.eps else _OWN_DTYPE_STEP)
        response = tolerance.conditioning(function, point, results, step, self.case.rng("conditioning"))
        terms, allowed = {name: self.terms(result, sources) for name, result in results.items()}, {}
        # In a large sample, sizes say little about the sums: an activation has none.
        measure = exact and self.arithmetic.eps <= EPS32 and max(terms.values(), default=0) > _MEASURED_TERMS
        short = tolerance.few_sources(function, point, results, self.case.rng("sources")) if measure else {}
        for name, result in results.items():
            relative = self.arithmetic.relative_error(terms[name], self.tied)
            bound = tolerance.allowed_error(result, response[name], floors[name], relative, self.arithmetic.tiny)
            if name in short:
                share = self.arithmetic.relative_error(min(terms[name], tolerance.SHORT_SUM), self.tied) / relative
                bound = np.where(short[name] & (result != 0), share * bound, bound)
            allowed[name] = bound if is_float(result.dtype) else np.zeros(result.shape)
        return allowed

    @cached_property
    def jumps(self) -> dict[str, np.ndarray]:
        """How far each output element may be off beyond `allowed`: near a jump, or through the rounding of parts."""
        arguments = (self.ruler.forward, self.ruler_point, self.ruler_outputs, self.arithmetic.eps)
        leaps = tolerance.leaps(*arguments, self.case.rng("jumps"), keep_ties=True)
        between = self._between_parts(lambda runner, point: runner.forward(point))
        return {name: np.maximum(leap, between.get(name, 0)) for name, leap in leaps.items()}

    def _between_parts(self, call: Callable[[Runner, Arrays], Arrays]) -> dict[str, np.ndarray]:
        """The error allowed for storing each part's output. No nudge of inputs or weights stands for that when, say, a
        batch norm follows a large bias."""
        own, step = self.on_own_form(), max(self.arithmetic.eps, tolerance.SMALLEST_STEP)
        rough = own.ruler.layer.roughened(step, self.case.rng("parts")) if own.expected is not None else None
        if rough is None or not (exact := tolerance.attempt(functools.partial(call, own.ruler), own.ruler_point)):
            return {}
        noisy = functools.partial(call, own.ruler.on(rough))
        response = tolerance.conditioning(noisy, own.ruler_point, exact, step, self.case.rng("parts nudged"))
        names = [name for name, result in exact.items() if is_float(result.dtype)]
        return {name: self.arithmetic.relative_error(1) * tolerance.pooled(response[name]) for name in names}

    @cached_property
    def targets(self) -> list[str]:
        """The inputs and weights that should get a gradient."""
        layer = self.subject.layer
        if not layer.has_backward() or not any(is_float(output.dtype) for output in self.outputs.values()):
            return []
        wanted = [name for name, argument in self.spec.arguments.items() if argument.grad]
        frozen = set(map(weight_name, layer.frozen_weights()))
        wanted += [name for name in self.subject.weights if name not in frozen]
        return [name for name in wanted if is_float(self.point[name].dtype) and self.point[name].size]

    def draw_upstream(self, purpose: str) -> dict[str, np.ndarray]:
        """In float64, but exact in each output's dtype."""
        rng = self.case.rng(purpose)
        outputs = {name: y for name, y in self.outputs.items() if is_float(y.dtype)}
        return {name: wide(as_type(random_signed(y.shape, rng), y.dtype)) for name, y in outputs.items()}

    @cached_property
    def upstream(self) -> dict[str, np.ndarray]:
        return self.draw_upstream("upstream")

    @cached_property
    def training_run(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The outputs of `vjp`, and every gradient that it gives under `upstream`."""
        return self.subject.vjp(self.point, self.upstream)

    @cached_property
    def gradients(self) -> dict[str, np.ndarray]:
        """The layer's gradients under `upstream`, for those targets that it gives one."""
        found = self.training_run[1] if self.targets else {}
        return {name: found[name] for name in self.targets if name in found}

    # The fine form is a float64 layer with a backward: the layer's own copy, or else the reference.

    def on_own_form(self) -> "Sample":
        """This sample, judged against the layer's own float64 copy in place of the reference."""
        return self._own_form or self

    @cached_property
    def _own_form(self) -> "Sample | None":
        if (runners := self.runners.on_own_form) is None or runners is self.runners:
            return None
        other = self.varied()
        for cached in ("_oracle_runner", "_consulted", "typical", "allowed"):
            vars(other).pop(cached, None)
        other.runners, other.oracle, other.upstream = runners, runners.oracle, self.upstream
        return other

    @cached_property
    def _fine(self) -> tuple[Runner, Arrays, dict[str, np.ndarray]] | None:
        for sample in filter(None, (self._own_form, self)):
            if sample.expected is not None and sample.ruler.layer.has_backward():
                runner, point = sample.ruler, sample.ruler_point
                found = tolerance.attempt(functools.partial(runner.gradients, upstream=self.upstream), point)
                if found and all(name in found and found[name].shape == g.shape for name, g in self.gradients.items()):
                    return runner, point, {name: found[name] for name in self.targets if name in found}
        return None

    @property
    def fine(self) -> Runner | None:
        return self._fine[0] if self._fine else None

    @property
    def fine_point(self) -> Arrays:
        return self._fine[1] if self._fine else self.point

    @property
    def expected_gradients(self) -> dict[str, np.ndarray] | None:
        """From the fine form's backward. Nothing here has verified it."""
        return self._fine[2] if self._fine else None

    @property
    def fine_is_own(self) -> bool:
        return self.runners.on_own_form is not None and self.fine is self.on_own_form().ruler

    @property
    def fine_backward_is_exact(self) -> bool:
        """A forward may keep float64 while its backward drops to float32."""
        if self.runners.exact_backward is None:
            case = replace(self.case, sizes=sweep.plainest(self.spec).sizes, values="normal")
            plain = Sample(self.spec, case, self.oracle, runners=self.runners)
            function, point, _, _ = (self if plain.outside_domain else plain)._gradient_ruler
            self.runners.exact_backward = tolerance.effective_epsilon(function, point, self.case.rng("eps")) == EPS64
        return self.runners.exact_backward

    @cached_property
    def _gradient_ruler(self) -> tuple[Function, Arrays, dict[str, np.ndarray], bool]:
        """Gradients as a function of the point and the upstream gradient, in float64 where that exists."""
        runner, point, found = self._fine or (self.subject, self.point, self.gradients)
        results = {name: found[name] for name in self.gradients}
        return lambda arrays: runner.gradients(arrays, arrays), {**point, **self.upstream}, results, bool(self._fine)

    @cached_property
    def gradient_allowed(self) -> dict[str, np.ndarray]:
        """The error that each element of `gradients` may have. It holds on standard-normal values only."""
        function, point, results, exact = self._gradient_ruler
        # A gradient that cancels to nothing still carries the rounding of the terms that cancelled.
        # Those of a mean over many elements are small in proportion.
        term, count = min(1.0, max(self.typical.values())), sum(u.size for u in self.upstream.values())
        floors = {name: max(rms(g), term * min(1.0, count / g.size)) for name, g in results.items()}
        return self._allowed(function, point, results, floors, {**self.point, **self.upstream}, exact)

    @cached_property
    def gradient_jumps(self) -> dict[str, np.ndarray]:
        """How far each element may be off beyond `gradient_allowed`: through a kink, through values that a forward
        saved rounded, or through a sum that the framework keeps in half precision."""
        function, point, results, _ = self._gradient_ruler
        leaps = tolerance.leaps(function, point, results, self.arithmetic.eps, self.case.rng("kinks"), False)
        gradients = functools.partial(self.subject.gradients, upstream=self.upstream)
        jitter = tolerance.jitter(gradients, self.point, self.gradients, self.arithmetic.eps, self.case.rng("jitter"))
        count = sum(u.size for u in self.upstream.values())
        between = self._between_parts(lambda runner, point: runner.gradients(point, self.upstream))
        for name, allowed in self.gradient_allowed.items():
            leaps[name] = np.maximum(leaps[name], between.get(name, 0))
            if name in self.batch_axes or name in self.half_summed:
                noisy = np.minimum(jitter[name], _NOISE_LIMIT * allowed)
                leaps[name] = np.maximum(leaps[name], np.where(noisy > allowed, noisy, 0))
            if name in self.half_summed:
                terms = max(count / results[name].size, self.batch_size or 1)
                leaps[name] = np.maximum(leaps[name], allowed * (1 + terms**0.5 / 2))
        return leaps

    @cached_property
    def half_summed(self) -> set[str]:
        if "16" not in self.case.dtype:
            return set()
        layer, inputs, keywords = self.subject.prepare(self.point)
        names = list(self.spec.arguments)
        return {names[k] if isinstance(k, int) else weight_name(k) for k in layer.stock_gradients(*inputs, **keywords)}
