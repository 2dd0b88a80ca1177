"""What every entry point does round the checks."""

import contextlib
import functools
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from notebook_harness.checks import CHECKS
from notebook_harness.core import randomness
from notebook_harness.core.result import Excused, Result, Status
from notebook_harness.judging import excuses, progress
from notebook_harness.judging.results import explain
from notebook_harness.judging.validation import Validation
from notebook_harness.numerics.floats import PRECISIONS
from notebook_harness.validation import autocast, single_values

#: The global generators, the warning filters and torch's switches belong to the process, so validations take turns.
_TURN = threading.RLock()


@contextlib.contextmanager
def isolated(precision: str | None) -> Iterator[None]:
    """Extreme values are tried on purpose, and their overflows are judged rather than printed."""
    tf32 = contextlib.nullcontext() if PRECISIONS[precision or "float32"] >= PRECISIONS["tf32"] else _without_tf32()
    with _TURN, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"), randomness.preserved(), tf32:
        yield


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """By default cuDNN rounds float32 operands to ten bits."""
    torch = sys.modules.get("torch")
    with contextlib.ExitStack() as restoring:

        def switch(owner: object, name: str, value: object) -> None:
            if (before := getattr(owner, name)) != value:
                restoring.callback(setattr, owner, name, before)
                setattr(owner, name, value)

        if torch:
            try:
                switch(torch.backends.cudnn, "allow_tf32", False)
                if (before := torch.get_float32_matmul_precision()) != "highest":
                    restoring.callback(torch.set_float32_matmul_precision, before)
                    torch.set_float32_matmul_precision("highest")
            except RuntimeError:  # torch refuses those switches once its newer ones have been used
                for owner in (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn):
                    switch(owner, "fp32_precision", "ieee")
        yield


def allowances(precision: str | None, tolerance: float) -> tuple[str, ...]:
    """The options that loosen a verdict, as it names them."""
    named = (precision and f"precision {precision}", tolerance != 1 and f"tolerance × {tolerance:g}")
    return tuple(words for words in named if isinstance(words, str))


def run_check(name: str, validation: Validation) -> Result:
    """Whatever goes wrong is a result."""
    start = time.perf_counter()
    try:
        run = functools.partial(_with_quirks_neutralised, name)
        result = single_values.with_exact_norms(run(validation), validation, run)
        result = autocast.also_without_it(result, validation, run)
    except (Exception, SystemExit) as error:
        progress.tell().raised(error)
        status, lines = explain(error)
        result = Result(name, status, "\n  ".join(lines))
    if result.status == Status.SKIPPED and name in validation.spec.require:
        result = replace(result, status=Status.INCOMPLETE, message=f"required, but {result.message}")
    return replace(result, seconds=time.perf_counter() - start, informs=CHECKS[name].informs)


def _with_quirks_neutralised(name: str, validation: Validation) -> Result:
    specs = (validation.spec, *validation.spec.variants.values())
    if not (quirks := list(dict.fromkeys(quirk for spec in specs for quirk in spec.subject.quirks(name)))):
        return CHECKS[name].run(validation)
    result = CHECKS[name].run(validation.neutralised(name))
    used = [Excused(excuses.QUIRK.name, quirk.reason) for quirk in quirks if quirk.reason]
    result = replace(result, excused=(*result.excused, *used))
    if result.status == Status.PASSED and (known := next((quirk for quirk in quirks if quirk.xfails), None)):
        return replace(result, status=Status.XFAILED, message=f"known: {known.reason}\nwithout that, {result.message}")
    return result
