"""Other tools, each used as its documentation shows: on one shape of standard-normal values, with its defaults.

Each gives True if it accepts the layer, False if it rejects it, and None where it doesn't apply.
"""

import itertools
import warnings

import numpy as np
import torch

from notebook_harness.adapters.torch.tensors import to_array, to_tensor
from notebook_harness.core.runner import snapshot
from notebook_harness.judging.backward import backward_at
from notebook_harness.judging.validation import Validation
from notebook_harness.numerics.floats import as_type, is_float, wide

#: Past this many inputs, gradcheck takes minutes on one fault and its twin.
_GRADCHECK_LIMIT = 8000
_OPERATORS = itertools.count()


def _plain_point(spec):
    """The spec's first case. Weights that start as ones or zeros are random, which only helps the peers."""
    validation = Validation(spec)
    return validation.point(validation.cases[0])


def _accepts(test):
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return test() is not False
    except Exception:
        return False


def _pairs(point):
    """Outputs beside those of the reference or the float64 copy, and gradients too if the reference has a backward."""
    found = [(point.outputs[name], y) for name, y in point.reference.outputs.items()]
    if point.has_independent_reference and point.reference.runner.source.has_backward() and backward_at(point).targets:
        expected = point.reference.runner.gradients(point.reference.arrays, backward_at(point).upstream)
        found += [(backward_at(point).gradients[name], expected[name]) for name in backward_at(point).targets]
    return found


def assert_close(spec):
    if (point := _plain_point(spec)).reference is None:
        return None

    def test():
        for got, expected in _pairs(point):
            torch.testing.assert_close(to_tensor(got), to_tensor(as_type(expected, point.case.dtype)))

    return _accepts(test)


def allclose(spec):
    if (point := _plain_point(spec)).reference is None:
        return None
    return _accepts(lambda: all(np.allclose(wide(a), wide(b), rtol=1e-2, atol=1e-2) for a, b in _pairs(point)))


def gradcheck(spec, fast=False):
    """In float64, as its documentation asks; in the layer's own dtype if the layer refuses that."""
    if not spec.subject.has_backward():
        return None
    point = _plain_point(spec)
    runner, arrays = point.runner, point.arrays
    wide_runner = type(runner)(runner.layer.astype(np.float64), spec, spec.seed)
    wide_point = {name: as_type(x, np.float64) for name, x in arrays.items()}
    if _accepts(lambda: wide_runner.forward(wide_point)):
        runner, arrays = wide_runner, wide_point
    targets = backward_at(point).targets
    if sum(arrays[name].size for name in targets) > _GRADCHECK_LIMIT:
        return None

    class Bridge(torch.autograd.Function):
        """Shares its memory with the layer, so that gradcheck sees writes in place."""

        @staticmethod
        def forward(ctx, *tensors):
            ctx.point = {**arrays, **dict(zip(targets, map(to_array, tensors), strict=True))}
            ctx.point |= {name: ctx.point[name].view() for name in runner.weights}
            outputs = snapshot(runner.live_forward(ctx.point))
            ctx.names = [name for name, y in outputs.items() if is_float(y.dtype)]
            return tuple(to_tensor(outputs[name]) for name in ctx.names)

        @staticmethod
        def backward(ctx, *grads):
            found = runner.live_vjp(ctx.point)[1](dict(zip(ctx.names, map(to_array, grads), strict=True)))
            return tuple(to_tensor(found[name].copy()) if name in found else None for name in targets)

    inputs = [to_tensor(arrays[name].copy()).requires_grad_() for name in targets]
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
    (x,) = _plain_point(spec).inputs.values()
    return _accepts(lambda: torch.library.opcheck(operator, (to_tensor(x.copy()).requires_grad_(),)))


PEERS = {
    "`gradcheck`": gradcheck,
    "`gradcheck(fast_mode=True)`": lambda spec: gradcheck(spec, fast=True),
    "`assert_close`": assert_close,
    "`allclose` at 1e-2": allclose,
    "`opcheck`": opcheck,
}
