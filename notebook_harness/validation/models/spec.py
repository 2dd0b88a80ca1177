"""`nh.ModelSpec`: a whole model to validate."""

import importlib
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from notebook_harness.core.spec import check_switch, settle_sequence_options
from notebook_harness.errors import UsageError, WithOptions, unknown
from notebook_harness.numerics.floats import PRECISIONS

TORCH_CHECKS = ("reference", "batch", "serialization", "differential", "layout", "purity", "gpu")
#: These run on a torch model as a whole.
_OF_THE_WHOLE = ("sequence", "compile")
ONNX_CHECKS = ("reference", "batch", "serialization", "optimization")


def need_packages(*packages: str) -> None:
    for package in packages:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise UsageError(f"this needs {package} ({error}): pip install {' '.join(packages)}") from None


def check_allowances(precision: str | None, tolerance: float, seed: int) -> None:
    if precision not in (None, *PRECISIONS):
        raise unknown("precision", precision, PRECISIONS)
    if not (isinstance(tolerance, numbers.Real) and 0 < tolerance < math.inf):
        raise UsageError(f"tolerance is a positive factor on the derived tolerance; got {tolerance!r}")
    if not (isinstance(seed, numbers.Integral) and seed >= 0):
        raise UsageError(f"seed must be an integer, 0 or more; got {seed!r}")


@dataclass(frozen=True, eq=False)
class ModelSpec(WithOptions):
    """A torch model or the path of an ONNX file, its inputs and the options. docs/models.md describes each."""

    model: Any
    inputs: Any = None
    _: KW_ONLY
    name: str | None = None
    precision: str | None = None
    tolerance: float = 1.0
    batched: bool = True
    #: One axis for all inputs, or an axis or None for each.
    batch_axis: int | Sequence[int | None] | None = None
    #: No output depends on a later position of this axis of the first input. A name stands for axis 1 of a tensor.
    causal: str | int | None = None
    #: This input's zeros mark positions that no other position's output depends on.
    padding: str | int | None = None
    #: Whether plain layers also run on drawn inputs.
    sweep: bool = True
    checks: Sequence[str] | None = None
    require: Sequence[str] = ()
    #: Each limit is a failure.
    strict: bool = False
    #: By check: a reason, or reasons by layer name or class, where * matches anything.
    expect: Mapping[str, str | Mapping[str, str]] = field(default_factory=dict)
    backends: Sequence[Any] = ("inductor",)
    modes: Sequence[str] = ("default",)
    seed: int = 0
    #: The name of the only layer to validate, with its parts.
    case: str | None = None

    def __post_init__(self) -> None:
        for option in ("checks", "require", "backends", "modes"):
            if not isinstance(value := getattr(self, option), list | tuple | set | None):
                object.__setattr__(self, option, [value])
        check_allowances(self.precision, self.tolerance, self.seed)
        check_switch("strict", self.strict)
        settle_sequence_options(self)
        if not isinstance(self.expect, Mapping):
            raise UsageError('expect must map checks to reasons, such as {"batch": {"pool": "mixes by design"}}')
        valid = ONNX_CHECKS if self.is_onnx else (*TORCH_CHECKS, *_OF_THE_WHOLE)
        for name in (*(self.checks or ()), *self.require, *self.expect):
            if name not in valid:
                raise unknown("check of a whole model:", name, valid)
        if not isinstance(self.expect.get("compile", ""), str):
            raise UsageError('the model is compiled whole, so expect takes one reason there: {"compile": "why"}')
        if not isinstance(self.expect.get("sequence", ""), str):
            raise UsageError('sequence runs on the whole model, so expect takes one reason there: {"sequence": "why"}')
        if self.is_onnx and (self.causal is not None or self.padding is not None):
            raise UsageError(
                "causal and padding are for torch models. Wrap an ONNX session in a function for nh.validate."
            )
        if self.checks is not None and not self.checks:
            raise UsageError(f"checks is empty. Leave it out, or choose from: {', '.join(valid)}.")
        axes = self.batch_axis if isinstance(self.batch_axis, list | tuple) else [self.batch_axis]
        if not all(isinstance(axis, int | None) for axis in axes):
            raise UsageError(f"batch_axis must be an axis, or an axis or None for each input; got {self.batch_axis!r}")
        if self.is_onnx and (self.case is not None or self.batch_axis is not None):
            raise UsageError("an ONNX model takes neither case nor batch_axis: it runs whole, on its own symbolic axes")
        if not self.is_onnx and self.inputs is None:
            raise UsageError("a torch model needs its inputs too, as in validate_model(model, [torch.randn(2, 8)])")

    @property
    def is_onnx(self) -> bool:
        return isinstance(self.model, str | os.PathLike)

    @property
    def title(self) -> str:
        return str(self.name or (Path(self.model).stem if self.is_onnx else type(self.model).__name__))

    @property
    def usual_checks(self) -> tuple[str, ...]:
        if self.is_onnx:
            return ONNX_CHECKS
        from notebook_harness.adapters.torch.decoding import cache_keyword

        is_sequence = self.causal is not None or self.padding is not None or cache_keyword(self.model)
        return (*TORCH_CHECKS, "sequence") if is_sequence and self.case is None else TORCH_CHECKS

    @property
    def selected_checks(self) -> list[str]:
        wanted = (*(self.usual_checks if self.checks is None else self.checks), *self.require)
        return [name for name in dict.fromkeys((*self.usual_checks, *_OF_THE_WHOLE)) if name in wanted]
