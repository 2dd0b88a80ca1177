"""Other tools, each used as its documentation shows: on one shape of standard-normal values, with its defaults.

Each gives True if it accepts the layer, False if it rejects it, and None where it doesn't apply.
"""

import itertools
import warnings

import numpy as np
import torch

from notebook_harness.adapters.torch.tensors import to_array, to_tensor
from notebook_harness.core.runner import snapshot
from notebook_harness.judging.validation import Validation
from notebook_harness.numerics.floats import as_type, is_float, wide

#: Past this many inputs, gradcheck takes minutes on one fault and its twin.
_GRADCHECK_LIMIT = 8000
_OPERATORS = itertools.count()


def _plain_sample(spec):
    """The spec's first case. Weights that start as ones or zeros are random, which only helps the peers."""
    trial = Validation(spec)
    return trial.sample(trial.cases[0])


def _accepts(test):
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return test() is not False
    except Exception:
        return False


def _pairs(sample):
    """Outputs beside those of the reference or the float64 copy, and gradients too if the reference has a backward."""
    found = [(sample.outputs[name], y) for name, y in sample.expected.items()]
    if sample.oracle.independent and sample.ruler.layer.has_backward() and sample.targets:
        expected = sample.ruler.gradients(sample.ruler_point, sample.upstream)
        found += [(sample.gradients[name], expected[name]) for name in sample.targets]
    return found


def assert_close(spec):
    if (sample := _plain_sample(spec)).expected is None:
        return None

    def test():
        for got, expected in _pairs(sample):
            torch.testing.assert_close(to_tensor(got), to_tensor(as_type(expected, sample.case.dtype)))

    return _accepts(test)


def allclose(spec):
    if (sample := _plain_sample(spec)).expected is None:
        return None
    return _accepts(lambda: all(np.allclose(wide(a), wide(b), rtol=1e-2, atol=1e-2) for a, b in _pairs(sample)))


def gradcheck(spec, fast=False):
    """In float64, as its documentation asks; in the layer's own dtype if the layer refuses that."""
    if not spec.subject.has_backward():
        return None
    sample = _plain_sample(spec)
    runner, point = sample.subject, sample.point
    wide_runner = type(runner)(runner.layer.astype(np.float64), spec, spec.seed)
    wide_point = {name: as_type(x, np.float64) for name, x in point.items()}
    if _accepts(lambda: wide_runner.forward(wide_point)):
        runner, point = wide_runner, wide_point
    targets = sample.targets
    if sum(point[name].size for name in targets) > _GRADCHECK_LIMIT:
        return None

    class Bridge(torch.autograd.Function):
        """Shares its memory with the layer, so that gradcheck sees writes in place."""

        @staticmethod
        def forward(ctx, *tensors):
            ctx.point = {**point, **dict(zip(targets, map(to_array, tensors), strict=True))}
            ctx.point |= {name: ctx.point[name].view() for name in runner.weights}
            outputs = snapshot(runner.live_forward(ctx.point))
            ctx.names = [name for name, y in outputs.items() if is_float(y.dtype)]
            return tuple(to_tensor(outputs[name]) for name in ctx.names)

        @staticmethod
        def backward(ctx, *grads):
            found = runner.live_vjp(ctx.point)[1](dict(zip(ctx.names, map(to_array, grads), strict=True)))
            return tuple(to_tensor(found[name].copy()) if name in found else None for name in targets)

    inputs = [to_tensor(point[name].copy()).requires_grad_() for name in targets]
    return _accepts(lambda: torch.autograd.gradcheck(Bridge.apply, inputs, fast_mode=fast))


def opcheck(spec):
    """It applies to custom operators, so to the layers that are a forward and a backward over tensors."""
    if not hasattr(spec.layer, "pair"):
        return None
    forward, backward = spec.layer.pair
    name = f"scoreboard::op{next(_OPERATORS)}"
    operator = torch.library.custom_op(name, lambda x: forward(x), mutates_args=(), schema="(Tensor x) -> Tensor")
    operator.register_fake(torch.empty_like)
    operator.register_autograd(
        lambda ctx, grad: backward(grad, *ctx.saved_tensors),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    (x,) = _plain_sample(spec).inputs.values()
    return _accepts(lambda: torch.library.opcheck(operator, (to_tensor(x.copy()).requires_grad_(),)))


PEERS = {
    "`gradcheck`": gradcheck,
    "`gradcheck(fast_mode=True)`": lambda spec: gradcheck(spec, fast=True),
    "`assert_close`": assert_close,
    "`allclose` at 1e-2": allclose,
    "`opcheck`": opcheck,
}
