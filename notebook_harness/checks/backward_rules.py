"""What `differential` asks of a backward, besides matching finite differences."""

import numpy as np

from notebook_harness.checks.evidence import Evidence, bound_on, spoken
from notebook_harness.checks.sample import Sample
from notebook_harness.core.result import Status
from notebook_harness.core.runner import weight_name
from notebook_harness.numerics import patterns
from notebook_harness.numerics.floats import finite, identical, largest, wide

#: Powers of two, which scale a right backward exactly. Half precision has little range to spare.
_UPSTREAM_SCALES, _HALF_UPSTREAM_SCALES = (2.0**10, 2.0**-20), (2.0**3,)
#: A result within this factor of the largest number may have overflowed on its way.
_HEADROOM = 16


def outputs_agree(sample: Sample, evidence: Evidence) -> bool:
    """A layer's training path must give what its inference path does, and freeze what it says it does."""
    if [y.shape for y in sample.outputs.values()] != [y.shape for y in sample.ruler_outputs.values()]:
        headline = "the outputs' shapes differ from the reference's, so there is nothing to difference"
        evidence.add(sample, headline, status=Status.INCOMPLETE)
        return False
    outputs, gradients = sample.training_run
    for name in map(weight_name, sample.subject.layer.frozen_weights()):
        if name in gradients and wide(gradients[name]).any():
            evidence.add(sample, f"{name} is frozen, but backward gives it a gradient")
    before, headline = len(evidence.comparisons), "{subject} is not the same from vjp as from forward"
    agree = all(
        identical(outputs[name], y)
        or evidence.compare(
            sample, spoken(sample, name), outputs[name], y, bound_on(sample, name, 2), "forward gives", headline
        )
        for name, y in sample.outputs.items()
    )
    if agree:
        del evidence.comparisons[before:]  # they say nothing of gradients
    return agree


def can_be_probed(sample: Sample, target: str, evidence: Evidence) -> bool:
    """Even on a kink, which the probes leave out, a gradient must be finite where the outputs are."""
    gradient = sample.gradients.get(target)
    if gradient is None or not (broken := ~np.isfinite(wide(gradient))).any():
        return True
    expected = (sample.expected_gradients or {}).get(target)
    sizes = [np.abs(finite(g)).max() for g in (gradient, expected) if g is not None]
    near_overflow = max(sizes) > largest(gradient.dtype) / _HEADROOM
    meant = not all(np.isfinite(wide(y)).all() for y in (*sample.ruler_outputs.values(), *sample.outputs.values()))
    if not (near_overflow or meant or _is_so_in_the_reference(sample, target)):
        pattern = patterns.describe(gradient, np.zeros(gradient.shape), broken)
        detail = f"at {np.argwhere(broken)[0].tolist()}, although the outputs are finite"
        headline = f"the gradient of {target} is {pattern}"
        evidence.add(sample, headline, detail, kind=f"{target} not finite", arrays={"got": gradient})
    return meant and not near_overflow and not broken.all()


def _is_so_in_the_reference(sample: Sample, target: str) -> bool:
    if not (sample.oracle and sample.oracle.independent and sample.ruler.layer.has_backward()):
        return False
    gradients = sample.ruler.gradients(sample.ruler_point, sample.upstream)
    return target in gradients and not np.isfinite(wide(gradients[target])).all()


def scales_with_upstream(sample: Sample, evidence: Evidence) -> None:
    """A backward is linear in its upstream gradient: it may not clip a large one, nor drop a small one."""
    if not sample.has_ordinary_values or not all(np.isfinite(wide(g)).all() for g in sample.gradients.values()):
        return
    half = any(array.dtype.name == "float16" for array in (*sample.point.values(), *sample.outputs.values()))
    for scale in _HALF_UPSTREAM_SCALES if half or sample.spec.precision == "float16" else _UPSTREAM_SCALES:
        scaled = sample.subject.gradients(sample.point, {name: scale * u for name, u in sample.upstream.items()})
        for name, gradient in sample.gradients.items():
            got, expected = wide(scaled.get(name, 0 * gradient)) / scale, wide(gradient)
            overflows = np.abs(expected).max() * scale > largest(gradient.dtype) / _HEADROOM
            if not (overflows or identical(got, expected)):
                headline = f"{{subject}} doesn't scale with the upstream gradient, when that is multiplied by {scale:g}"
                bound, source = bound_on(sample, name, 2), "unscaled it is"
                evidence.compare(sample, spoken(sample, name), got, expected, bound, source, headline, f"{name} scale")
