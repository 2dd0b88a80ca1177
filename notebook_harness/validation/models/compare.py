"""`nh.compare`: two forms of one model, layer by layer."""

import warnings
from typing import Any

import numpy as np

from notebook_harness.core import randomness
from notebook_harness.core.summary import Summary
from notebook_harness.validation import environment
from notebook_harness.validation.models.spec import allowances, check_allowances, need_packages
from notebook_harness.validation.report import Report


def compare(
    model: Any,
    other: Any,
    inputs: Any,
    *,
    name: str | None = None,
    precision: str | None = None,
    tolerance: float = 1.0,
    seed: int = 0,
) -> Report:
    """Sets each layer of `other` against the layer of that name in `model`, with both fed the same inputs.

    The report gives each layer's own error and the error accumulated up to it, and names the first layer that is
    beyond its tolerance. The tolerance follows the coarser of the two sides' float types.
    """
    check_allowances(precision, tolerance, seed)
    need_packages("torch")
    from notebook_harness.validation.models.torch_forms import TwoForms

    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"), randomness.preserved():
        forms = TwoForms(model, other, inputs, seed, precision, tolerance)
        result, parts = forms.compared()
    summary = Summary(
        name or f"{type(model).__name__} against its other form",
        (result,),
        forms.description(),
        seed=seed,
        allowances=allowances(precision, tolerance),
        versions=environment.versions(with_cuda=False),
        parts=parts,
    )
    return Report(summary)
