"""`nh.validate`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from notebook_harness.core.spec import Spec
from notebook_harness.cuda import session
from notebook_harness.errors import UsageError
from notebook_harness.validation.report import Report
from notebook_harness.validation.summarising import summarise


def validate(
    layer: Any, inputs: Sequence[Any] | Mapping[str, Any] | None = None, *, device: str | None = None, **options: Any
) -> Report:
    """Runs the checks on a spec, or on a layer with its inputs. The options are those of `Spec`.

    A fault in the layer never raises: it is a result. A mistake in the call raises at once.
    """
    if isinstance(layer, Spec):
        changes = options if inputs is None else {**options, "inputs": inputs}
        return run(replace(layer, **changes) if changes else layer, device)
    if inputs is None:
        raise UsageError('validate needs the layer\'s inputs too, as in validate(layer, [("batch", 64)])')
    return run(Spec(layer, inputs, **options), device)


def run(spec: Spec, device: str | None = None, target: str = "", informing: bool = False) -> Report:
    """`target` is what the command line calls this spec. `informing` adds the checks that only measure."""
    device = session.choose_device(device)
    return Report(summarise(spec, device, target, informing), spec, device)
