"""Eager against `torch.compile`, with float64 as the judge of both."""

import copy
import functools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from notebook_harness.adapters import compile_timing
from notebook_harness.adapters.compile_timing import Race, Setting
from notebook_harness.adapters.tensors import tensors_in, to_tensor
from notebook_harness.adapters.torch import TorchFunction, TorchModule
from notebook_harness.adapters.torch_parts import steady_copy
from notebook_harness.checks.evidence import Evidence, counted, describe_exception
from notebook_harness.checks.sample import Sample
from notebook_harness.checks.trial import Trial
from notebook_harness.core.inputs import BATCH
from notebook_harness.core.layer import Layer
from notebook_harness.core.result import Comparison, Finding, Result, Status, Table
from notebook_harness.core.runner import named_outputs, weight_name
from notebook_harness.errors import IncompleteError, UsageError
from notebook_harness.numerics import floats, patterns, tolerance
from notebook_harness.numerics.differences import random_signed
from notebook_harness.numerics.floats import as_type, finite, identical, is_float, rms
from notebook_harness.numerics.statistics import ErrorStats, absolute_error
from notebook_harness.numerics.tolerance import Arrays

_FACTOR, _HALF_FACTOR = 2, 3
#: The floor is one rounding of the result, and this many of a float32 sum in another order.
_FLOOR_ROUNDINGS = 32
#: One element's error may lie this far above the rms floor.
_PEAK = 8
#: Eager's error growing so much under a nudge of a few ulps means a kink, on whose other side compiled code may fall.
_JUMP, _NUDGE, _NUDGES = 10, 8, 3


def can_compile(layer: Layer) -> bool:
    return isinstance(layer, TorchModule | TorchFunction)


@dataclass
class _Duel:
    """One layer under one setting, on a series of inputs. The first is judged with its gradients."""

    eager: Any
    #: Each maps the names that messages use to arrays.
    batches: list[Arrays]
    keywords: tuple[str, ...]
    setting: Setting
    seed: int
    precision: str | None
    factor: float
    comparisons: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: Seconds of the first call, by phase.
    first_calls: dict[str, float] = field(default_factory=dict)
    #: For each batch: the graphs that it added, and eager's and the compiled outputs.
    runs: list[tuple[int, Arrays, Arrays]] = field(default_factory=list)
    breaks: list[tuple[str, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if isinstance(self.eager, TorchModule):
            self.eager = copy.copy(self.eager)
            TorchModule.__init__(self.eager, steady_copy(self.eager._module), self.eager.device)
        self.state = {name: array.copy() for name, array in self.eager.named_state().items()}
        self.wide = self.eager.astype(np.float64)
        self.compiled = self.eager.with_arrays({})
        self.eager = self.eager.with_arrays({})

    def _split(self, inputs: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        return ([], dict(zip(self.keywords, inputs, strict=True))) if self.keywords else (inputs, {})

    def _run(self, layer: Layer, inputs: Arrays, training: bool) -> dict[str, np.ndarray]:
        """The outputs or else the gradients too, by the names that messages use."""
        cast = functools.partial(as_type, dtype=np.float64) if layer is self.wide else np.copy
        layer.reset({name: cast(array) for name, array in self.state.items()}, self.seed)
        args, kwargs = self._split([cast(x) for x in inputs.values()])
        returned, pullback = layer.vjp(*args, **kwargs) if training else (layer.forward(*args, **kwargs), None)
        outputs, rng = named_outputs(returned), np.random.default_rng(self.seed)
        results = {"the output" if name == "output" else name: y for name, y in outputs.items()}
        if pullback:
            upstream = tuple(as_type(random_signed(y.shape, rng), y.dtype) for y in outputs.values())
            found = pullback(upstream)
            named = dict(zip(inputs, found.inputs, strict=True)) | {weight_name(n): g for n, g in found.weights.items()}
            results = {f"{name} with gradients on": y for name, y in results.items()}
            results |= {f"the gradient of {name}": g for name, g in named.items() if g is not None}
        return results

    def fight(self) -> Finding | None:
        """The first thing that compiling gets wrong. Call it under `fresh_compiler`."""
        if isinstance(self.compiled, TorchModule):
            _ = self.compiled._slots  # found by name, which compiling prefixes
            self.compiled._module = self.setting.compile(self.compiled._module)
        else:
            self.compiled._forward = self.setting.compile(self.compiled._forward)
        for number, inputs in enumerate(self.batches):
            for training in (False, True)[: 1 if number else 2]:
                eager = self._run(self.eager, inputs, training)
                if training and not any(name.startswith("the gradient") for name in eager):
                    continue
                graphs, start = compile_timing.graphs_compiled(), time.perf_counter()
                compiled = self._run(self.compiled, inputs, training)
                self.first_calls.setdefault("training" if training else "inference", time.perf_counter() - start)
                if not training:
                    self.runs.append((compile_timing.graphs_compiled() - graphs, eager, compiled))
                self.breaks = compile_timing.graph_breaks()
                if finding := self._judge(inputs, training, eager, compiled):
                    shape = next(iter(inputs.values())).shape
                    return replace(finding, headline=finding.headline + f", for inputs of shape {shape}" * bool(number))
        return None

    def _judge(self, inputs: Arrays, training: bool, eager: Arrays, compiled: Arrays) -> Finding | None:
        exact = tolerance.attempt(lambda point: self._run(self.wide, point, training), inputs)
        if any(name not in exact or exact[name].shape != y.shape for name, y in eager.items()):
            exact = eager
            self.notes.append("The layer has no float64 form, so compiled results are held to eager's.")

        @functools.cache
        def nearby() -> list[Arrays]:
            steps = [sign * _NUDGE * floats.EPS32 for sign in (1, -1)]
            rngs = ((step, np.random.default_rng([self.seed, n])) for n in range(_NUDGES) for step in steps)
            run = functools.partial(self._run, self.eager, training=training)
            return [tolerance.attempt(run, tolerance.nudged(inputs, step, rng, keep_ties=True)) for step, rng in rngs]

        size = min(1.0, rms(next(iter(exact.values()))))
        for name, y in eager.items():
            got = compiled.get(name, np.zeros_like(y))
            if (got.shape, got.dtype) != (y.shape, y.dtype):
                return Finding(Status.FAILED, f"{name} is {got.dtype} {got.shape}, but eager's is {y.dtype} {y.shape}")
            # A gradient that cancels to nothing still carries the rounding of the terms that cancelled.
            scale = max(rms(exact[name]), size * name.startswith("the gradient"))
            comparisons, finding = self._compare(name, got, exact[name], y, scale)
            if finding:
                others = [found[name] for found in nearby() if name in found and found[name].shape == y.shape]
                worst = max(others, key=lambda other: rms(absolute_error(other, exact[name])), default=y)
                own, moved = (rms(absolute_error(side, exact[name])) for side in (y, worst))
                if moved > _JUMP * max(own, _NUDGE * floats.EPS32 * scale) or exact is eager:
                    comparisons, finding = self._compare(name, got, exact[name], worst, scale)
                    self.notes.append("Some results are held to eager's error a few ulps away, since that jumps.")
            self.comparisons += comparisons
            if finding:
                return finding
        return None

    def _compare(
        self, name: str, got: np.ndarray, exact: np.ndarray, eager: np.ndarray, scale: float
    ) -> tuple[list[Comparison], Finding | None]:
        """In rms, and in the worst element, which one wrong element among millions would not move."""
        # Where eager overflows too, there is nothing to hold the compiled form to.
        usable = np.isfinite(absolute_error(eager, exact))
        errors, own = (np.where(usable, absolute_error(side, exact), 0) for side in (got, eager))
        eps = (
            max(floats.epsilon(got.dtype), floats.PRECISIONS.get(self.precision or "", 0)) if is_float(got.dtype) else 0
        )
        factor = self.factor * (_HALF_FACTOR if eps > floats.EPS32 else _FACTOR)
        floor = self.factor * (eps + _FLOOR_ROUNDINGS * min(eps, floats.EPS32))
        if rms(exact) < rms(own) < floor**0.5 * scale:  # the right answer is zero, and both sides give only rounding
            factor *= _PEAK
        peak = factor * own.max(initial=0) + _PEAK * floor * np.maximum(np.abs(finite(exact)), scale)
        allowed, error = factor * rms(own) + floor * scale, rms(errors)
        stats = ErrorStats.of(got, exact, np.where(usable, peak, np.inf), got.dtype)
        overall = ErrorStats.of(np.array(error), np.zeros(()), np.array(allowed), np.float64)
        case, sensitivity = f"{self.setting}: {name}", allowed / rms(exact) if rms(exact) else None
        comparisons = [
            Comparison(case, "the worst element", stats, sensitivity),
            Comparison(case, "rms error", ErrorStats(worst=overall.worst), sensitivity),
        ]
        if all(comparison.ok for comparison in comparisons) or not stats.worst:
            return comparisons, None
        wrong = errors > peak
        pattern = patterns.describe(got, exact, wrong) if wrong.any() else "less accurate than eager's"
        details = (
            f"against float64, its rms error is {error:.2g} and eager's {rms(own):.2g} (allowed {allowed:.2g})",
            f"at {list(stats.worst.index)}: got {stats.worst.got:.9g}, float64 gives {stats.worst.expected:.9g}",
        )
        return comparisons, Finding(Status.FAILED, f"{name} is {pattern}", details)

    def races(self) -> Iterator[tuple[str, Race]]:
        for phase, first_call in self.first_calls.items():
            sides = [functools.partial(self._step, side, phase == "training") for side in (self.eager, self.compiled)]
            yield phase, compile_timing.race(sides[0], sides[1], first_call)

    @functools.cached_property
    def _tensors(self) -> list[torch.Tensor]:
        return [to_tensor(x.copy()).to(self.eager.device) for x in self.batches[0].values()]

    def _step(self, layer: Any, training: bool) -> None:
        """A bare call, without the harness's conversions."""
        with torch.set_grad_enabled(training):
            leaves = [x.detach().requires_grad_(training and x.is_floating_point()) for x in self._tensors]
            args, kwargs = self._split([leaf.clone() for leaf in leaves])
            if outputs := [y for y in tensors_in(layer._call(*args, **kwargs)) if y.requires_grad and training]:
                sources = [x for x in (*leaves, *layer._trainable().values()) if x.requires_grad]
                torch.autograd.grad(outputs, sources, [torch.ones_like(y) for y in outputs], allow_unused=True)

    def parts(self) -> Iterator[tuple[str, "_Duel"]]:
        found = []
        for inputs in self.batches:
            args, kwargs = self._split([x.copy() for x in inputs.values()])
            found.append({part.name: part for part in self.eager.parts(*args, **kwargs)})
        for name, part in found[0].items():
            series = [dict(enumerate(parts[name].inputs)) for parts in found if name in parts]
            batches: list[Arrays] = [{f"input {n}": np.asarray(x) for n, x in inputs.items()} for inputs in series]
            yield name, _Duel(part.layer, batches, (), self.setting, self.seed, self.precision, self.factor)


def _outcome(duel: _Duel, then: Any = None) -> Finding | None:
    """`then` is called after a clean fight, while the compiled code is still there."""
    try:
        with compile_timing.fresh_compiler():
            return duel.fight() or (then and then())
    except IncompleteError as error:
        return Finding(Status.INCOMPLETE, str(error))
    except Exception as error:
        headline, *details = [line for line in describe_exception(error) if line.strip()]
        return Finding(Status.CRASHED, headline, tuple(details))


def _smallest_wrong(duel: _Duel, status: Status) -> tuple[str, str] | None:
    """The deepest sub-module that goes wrong the same way when it alone is compiled, and how."""
    for name, inner in duel.parts():
        if (finding := _outcome(inner)) and finding.status == status:
            deeper = _smallest_wrong(inner, status)
            path = name.partition(" (call ")[0]
            return (f"{path}.{deeper[0]}", deeper[1]) if deeper else (path, finding.headline)
    return None


def _batches(sample: Sample) -> list[Arrays]:
    """The sample's inputs, then its samples in batches of other sizes. The last shows if torch still recompiles."""
    size, batches = sample.batch_size or 0, [sample.inputs]
    listed = sample.spec.allowed_sizes.get(BATCH)
    for other in [n for n in dict.fromkeys(listed or (size + 1, 1, size + 2)) if size and n not in (0, size)]:
        inputs = dict(sample.inputs)
        for name, axes in sample.batch_axes.items():
            for axis in axes:
                inputs[name] = np.take(inputs[name], range(other), axis, mode="wrap")
        allowed = BATCH not in sample.case.sizes or sample.spec.allows({**sample.case.sizes, BATCH: other})
        if allowed and tolerance.attempt(sample.subject.forward, {**sample.point, **inputs}):
            batches.append(inputs)
    return list(batches)


def _invariance(first: Arrays, other: Arrays) -> str:
    """How far the samples that two batches share differ."""
    gaps = []
    for name, y in first.items():
        if y.ndim == other[name].ndim and y.shape != other[name].shape:
            shared = tuple(slice(min(a, b)) for a, b in zip(y.shape, other[name].shape, strict=True))
            a, b = y[shared], other[name][shared]
            gaps.append(0.0 if identical(a, b) else absolute_error(a, b).max() / (rms(a) or 1))
    return "–" if not gaps else f"{max(gaps):.1e} of the rms" if max(gaps) else "bit for bit"


@dataclass
class _Tables:
    times: list[tuple[str, ...]] = field(default_factory=list)
    sizes: list[tuple[str, ...]] = field(default_factory=list)
    breaks: dict[tuple[str, ...], None] = field(default_factory=dict)
    gains: list[str] = field(default_factory=list)

    def add(self, duel: _Duel, label: str) -> Finding | None:
        if not compile_timing.graphs_compiled():
            return Finding(Status.INCOMPLETE, "torch.compile captured no graph, so only eager code ran")
        for phase, race in duel.races():
            self.times.append((label, phase, *race.cells))
            self.gains += [f"speed-up {race.speed_up[1]:.2f} with {label}"] * (phase == "inference")
        _, eager, compiled = duel.runs[0]
        for inputs, (graphs, other_eager, other_compiled) in zip(duel.batches, duel.runs, strict=True):
            shape = "×".join(map(str, next(iter(inputs.values())).shape))
            moved = _invariance(eager, other_eager), _invariance(compiled, other_compiled)
            self.sizes.append((label, shape, str(graphs), *moved))
        return None

    def all(self) -> list[Table]:
        sizes = ("backend", "first input", "graphs compiled", "eager moves by", "compiled moves by")
        tables = (
            Table("Cost and gain", ("backend", "phase", *Race.COLUMNS), tuple(self.times)),
            Table("Recompiles and batch invariance, over batch sizes in this order", sizes, tuple(self.sizes)),
            Table("Graph breaks", ("reason", "place"), tuple(self.breaks)),
        )
        return [table for table in tables if table.rows]


def examine(trial: Trial) -> Result:
    evidence, spec, tables, part = Evidence(trial, "compile"), trial.spec, _Tables(), None
    try:
        settings = compile_timing.settings(spec.backends, spec.modes)
    except UsageError as error:
        return Result("compile", Status.INCOMPLETE, str(error))
    samples = _first_of_each_dtype(trial)
    for sample, setting in ((sample, setting) for sample in samples.values() for setting in settings):
        label = str(setting) + f", {sample.case.dtype}" * (len(samples) > 1)
        options = sample.spec.keywords, setting, spec.seed, spec.precision, spec.tolerance
        duel = _Duel(sample.subject.layer, _batches(sample), *options)
        finding = _outcome(duel, functools.partial(tables.add, duel, label))
        tables.breaks |= dict.fromkeys(duel.breaks)
        evidence.comparisons += duel.comparisons
        evidence.notes += duel.notes
        if finding:
            details = finding.details
            if finding.status != Status.INCOMPLETE and (smallest := _smallest_wrong(duel, finding.status)):
                part = part or smallest[0]
                details += (f"the smallest sub-module that is wrong when compiled is {smallest[0]}: {smallest[1]}",)
            evidence.add(None, f"compiled with {label}, {finding.headline}", *details, status=finding.status)
    evidence.tables += tables.all()
    breaks = counted(len(tables.breaks), "graph break")
    passed = f"compiled results are as near float64 as eager's; {', '.join(tables.gains)}; {breaks}"
    return replace(evidence.conclude(passed), part=part)


def _first_of_each_dtype(trial: Trial) -> Mapping[str, Sample]:
    """Each case would be compiled anew, so the sweep is left to the other checks."""
    found: dict[str, Sample] = {}
    for case in trial.cases:
        if case.dtype not in found and not (sample := trial.sample(case)).outside_domain:
            found[case.dtype] = sample
    return found
