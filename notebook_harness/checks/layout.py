"""The `layout` check."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from notebook_harness.checks.evidence import Evidence, bound_on, counted, describe_exception, spoken
from notebook_harness.checks.sample import Sample
from notebook_harness.checks.trial import Trial
from notebook_harness.core.result import Result, Table
from notebook_harness.core.runner import ContractError, snapshot, upstream_for
from notebook_harness.cuda.faults import KernelError
from notebook_harness.errors import IncompleteError
from notebook_harness.numerics.floats import identical, wide
from notebook_harness.numerics.tolerance import attempt
from notebook_harness.numerics.views import Layout, View, layouts

#: A view may take another code path, with sums in another order. A misread one is wrong outright.
_SIDES = 8
#: Kernels keep their vector loads for sizes that this divides.
_VECTOR = 8


def check_layout(trial: Trial) -> Result:
    """Strided, transposed, broadcast and offset views of inputs and upstream gradients give the same answer as
    dense arrays, or are refused."""
    evidence, refused, accepted = Evidence(trial, "layout"), {}, 0
    for sample, thorough in _chosen(trial):
        tries: list[_Try] = []
        with evidence.watching(sample):
            tries = list(_tries(sample, thorough))
        for one in tries:
            with evidence.watching(sample):
                if why := _refusal(one, evidence):
                    refused[str(one)] = why
                accepted += not why
    if refused:
        evidence.tables.append(Table("Views that were refused", ("view", "error"), tuple(refused.items())))
    if refused and not accepted:
        evidence.unverified.append("layout: the layer refused every view")
        return evidence.skip(f"every view was refused: {next(iter(refused.values()))}")
    if evidence.comparisons and all(comparison.is_blind for comparison in evidence.comparisons):
        evidence.unverified.append("layout: the plainest cases are too ill-conditioned to tell views apart")
        return evidence.skip("the tolerance would accept any answer on the cases that views are tried on")
    refusals = f", and {counted(len(refused), 'kind')} of view refused" * bool(refused)
    return evidence.conclude(f"the same answers for {counted(accepted, 'view')}{refusals}", zeros_count=True)


def _chosen(trial: Trial) -> Iterator[tuple[Sample, bool]]:
    """Each configuration's plainest case, and one in which a vectorised path would run. Only the first
    configuration gets every layout."""
    groups: dict[tuple[str, str], list[Sample]] = {}
    for sample in trial.samples:
        groups.setdefault((sample.case.variant, sample.case.dtype), []).append(sample)
    for number, ((variant, _), samples) in enumerate(groups.items()):
        normal = [sample for sample in samples if sample.case.values == "normal"] or samples
        yield normal[0], not variant
        first = next(iter(normal[0].inputs))
        even = [s for s in normal if s.size > 1 and all(n % _VECTOR == 0 for n in s.inputs[first].shape[-1:])]
        yield from [(sample, not number) for sample in even[:1] if sample is not normal[0] and not variant]


@dataclass(frozen=True)
class _Try:
    """One array as a view, and the others dense. An output's name stands for its upstream gradient."""

    dense: Sample
    name: str
    layout: Layout

    @property
    def is_input(self) -> bool:
        return self.name in self.dense.inputs

    @property
    def array(self) -> str:
        if self.is_input:
            return self.name
        return "the upstream gradient" + f" of {self.name}" * (self.name != "output")

    def __str__(self) -> str:
        return f"{self.array} is {self.layout.words}"


def _tries(sample: Sample, thorough: bool) -> Iterator[_Try]:
    _ = sample.outputs  # a crash on dense arrays is no refusal
    for name, array in {**sample.inputs, **(sample.upstream if sample.gradients else {})}.items():
        is_input = name in sample.inputs
        written = name in sample.spec.spoiled if is_input else "grad" in sample.spec.spoiled
        for layout in layouts(array.shape):
            # A random mask may be drawn in memory order, and one element can't be overwritten as if it were many.
            if (layout.permutes and is_input and sample.is_random) or (layout.repeated and written):
                continue
            if not layout.repeated:
                yield from [_Try(sample, name, layout)] * (thorough or "strided" in layout.words)
            elif thorough and (dense := _repeating(sample, name, layout.values_for(array))):
                yield _Try(dense, name, layout)


def _repeating(sample: Sample, name: str, values: np.ndarray) -> Sample | None:
    """The sample with values that a broadcast can hold, unless those leave the layer's domain."""
    if name not in sample.inputs:
        return sample.varied(upstream={name: values}, tied=True)
    dense = sample.varied({name: values}, tied=True)
    outputs = {} if dense.outside_domain else attempt(lambda _: dense.outputs, {})
    same_shapes = [y.shape for y in outputs.values()] == [y.shape for y in sample.outputs.values()]
    return dense if same_shapes and all(np.isfinite(wide(y)).all() for y in outputs.values()) else None


def _run(one: _Try, views: list[View]) -> Iterator[dict[str, np.ndarray]]:
    """The outputs, then the gradients."""
    sample = one.dense

    def viewed(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if one.name in arrays:
            views.append(one.layout.hold(arrays[one.name]))
            arrays[one.name] = views[-1].array
        return arrays

    if one.is_input:
        yield snapshot(sample.subject.live_forward(viewed(sample.subject.copied(sample.point))))
    if sample.gradients:
        outputs, pull = sample.subject.live_vjp(viewed(sample.subject.copied(sample.point)))
        yield snapshot(pull(viewed(upstream_for(outputs, sample.upstream))))


def _refusal(one: _Try, evidence: Evidence) -> str:
    """Compares what the view gives. The text is that of the layer's exception, if it raised one."""
    sample, views = one.dense, list[View]()
    expected, results, why = {**sample.outputs, **sample.gradients}, dict[str, np.ndarray](), ""
    try:
        for found in _run(one, views):
            results |= found
    except KernelError as error:
        for fault in error.faults:
            kind = f"{fault.kind} {fault.places}"
            evidence.add(sample, f"when {one}: {fault.headline}", *fault.details, kind=kind)
    except (ContractError, IncompleteError):
        raise
    except Exception as error:
        why = describe_exception(error)[0]
    for name in filter(results.__contains__, expected):
        bound, source = bound_on(sample, name, _SIDES), "a dense array gives"
        headline, kind = f"{{subject}} changes when {one}", f"view of {one.name}"
        subject, got = spoken(sample, name), results[name]
        if identical(got, expected[name]) and one.layout.repeated:
            continue  # its tolerance would have to be derived anew, for nothing
        if not evidence.compare(sample, subject, got, expected[name], bound, source, headline, kind):
            return why
    if any(view.spilled for view in views):
        evidence.add(sample, f"the layer writes between the elements when {one}", kind=f"spill of {one.name}")
    return why
