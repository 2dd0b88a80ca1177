"""A configuration as a layer, so that the full validation can judge it on other values and sizes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from notebook_harness.checks import CHECKS
from notebook_harness.core import sweep
from notebook_harness.core.inputs import BATCH, Input, as_input
from notebook_harness.core.spec import Spec
from notebook_harness.errors import UsageError, unknown
from notebook_harness.numerics.floats import PRECISIONS, as_type, identical, is_float
from notebook_harness.numerics.tolerance import Arithmetic
from notebook_harness.tuning.plan import Plan, is_array, is_unwritten, scalars
from notebook_harness.tuning.rules import spell
from notebook_harness.tuning.verify import Rounding


class KernelLayer:
    """Making one checks `shapes=` against the arguments, and compiles nothing."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.arrays = {name: value for name, value in plan.given.items() if is_array(value)}
        self.has_reference = all(map(callable, plan.sources.values()))
        if self.has_reference:
            taken = [name for output in plan.sources for name in plan.taken_by(output)]
        else:
            taken = [name for name, array in self.arrays.items() if not _is_uniform(array)]
        plain = [name for name, array in self.arrays.items() if is_float(array.dtype) or array.dtype.kind in "biu"]
        self.inputs = [name for name in dict.fromkeys(taken) if name in plain and not is_unwritten(self.arrays[name])]
        self.shapes = {name: as_input(shape) for name, shape in plan.tuning.shapes.items()}
        self._check_shapes()

    def _check_shapes(self) -> None:
        for name in self.shapes:
            if name not in self.arrays:
                raise unknown("array in shapes:", name, self.arrays)
        sizes = scalars(self.plan.given)
        for name, array in self.arrays.items() if self.shapes else ():
            if name not in self.shapes:
                raise UsageError(f"shapes must give the shape of every array, and lacks {name}")
            shape = self.shapes[name].shape
            for size, length in zip(shape, array.shape, strict=False):
                if isinstance(size, str):
                    sizes.setdefault(size, length)
            if len(shape) != array.ndim or self.shapes[name].shape_for(sizes) != array.shape:
                known = spell({size: sizes[size] for size in shape if isinstance(size, str) and size in sizes})
                raise UsageError(f"shapes gives {name} as {shape}, with {known}, but it has shape {array.shape}")
            if name not in self.inputs and self.shapes[name].size_names and not _is_uniform(array):
                raise UsageError(f"{name} can't be resized, since no function in expected takes it. Fix its shape.")

    def specs(self) -> list[Spec]:
        """The strictest first. There are none if the kernel has no input to vary."""
        options = self.plan.tuning.validation
        if callable(options):
            if not isinstance(spec := options(dict(self.plan.configuration)), Spec):
                raise UsageError(f"the validation function must return an nh.Spec; got {type(spec).__name__}")
            return [spec]
        if options is False or not self.inputs:
            return []
        rounding = Rounding.of(self.plan)
        # Values are drawn in the type with the least range, so that every argument can hold them.
        coarsest = max(rounding.dtypes, key=PRECISIONS.__getitem__, default="float32")
        dtype = "float16" if "float16" in rounding.dtypes else coarsest

        def layer(**inputs: np.ndarray) -> Any:
            return self._launch(inputs, dtype)

        layer.__doc__ = f"{self.plan.kernel.source.name} with {spell(self.plan.configuration)}"
        defaults: dict[str, Any] = {
            "inputs": {name: self._input(name, dtype) for name in self.inputs},
            "reference": self._reference if self.has_reference else None,
            "name": self.plan.tuning.title,
            "dtypes": [dtype],
            "precision": rounding.coarsest if rounding.coarsest != dtype else None,
            "tolerance": self.plan.tuning.tolerance,
            "checks": _checks(),
            "batched": any(BATCH in self.shapes[name].shape for name in self.inputs if self.shapes),
            "seed": self.plan.tuning.seed,
        }
        spec = Spec(layer, **{**defaults, **(options if isinstance(options, Mapping) else {})})
        if not rounding.narrow_sums:
            return [spec]
        # The checks expect sums in float32. The budget has already accepted narrower ones, so allow for them.
        lengths = [size for case in sweep.cases(spec) for size in case.sizes.values()]
        arrays = self.arrays.values()
        terms = max([1, *lengths, *(n for x in arrays for n in (*x.shape, x.size // max(len(x), 1) if x.ndim else 1))])
        narrow, strict = (
            Arithmetic(PRECISIONS[rounding.coarsest], 0, 1, sums).relative_error(terms) for sums in (True, False)
        )
        factor = round(float(narrow / strict))
        return [spec, replace(spec, tolerance=spec.tolerance * factor)]

    def _input(self, name: str, dtype: str) -> Any:
        array = self.arrays[name]
        if not self.shapes:
            return as_type(array, dtype)
        if is_float(array.dtype) or isinstance(self.plan.tuning.shapes[name], Input):
            return self.shapes[name]
        if not self.shapes[name].size_names:
            return array
        return replace(self.shapes[name], dtype=array.dtype, low=int(array.min()), high=int(array.max()) + 1)

    def _changes(self, inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """The inputs, with the size arguments and the other arrays made to fit them."""
        if not self.shapes:
            return dict(inputs)
        sizes: dict[str, int] = {}
        for name, array in (*self.arrays.items(), *inputs.items()):
            sizes |= {s: n for s, n in zip(self.shapes[name].shape, array.shape, strict=True) if isinstance(s, str)}
        resized = {
            name: np.resize(array, self.shapes[name].shape_for(sizes))
            for name, array in self.arrays.items()
            if not any(array is self.arrays[other] for other in inputs)
        }
        return {**{name: sizes[name] for name in scalars(self.plan.given) if name in sizes}, **resized, **inputs}

    def _launch(self, inputs: Mapping[str, np.ndarray], dtype: str) -> tuple[np.ndarray, ...]:
        if any(is_float(array.dtype) and array.dtype.name != dtype for array in inputs.values()):
            raise TypeError("the configuration fixes the types")
        arguments = self.plan.launch(self._changes(inputs))
        before = self.plan.arguments(self._changes(inputs))
        for name in inputs.keys() - self.plan.sources.keys():
            if not identical(arguments[name], before[name]):  # the kernel had a copy, and the checks should see this
                inputs[name][...] = arguments[name]
        outputs = [arguments[name] for name in self.plan.sources]
        # The checks take an output in the inputs' type, or in float32 from 16 bits.
        wanted = (dtype, "float32" if "16" in dtype else dtype)
        return tuple(output if output.dtype.name in wanted else as_type(output, wanted[1]) for output in outputs)

    def _reference(self, **inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        changes = self._changes(inputs)
        return tuple(self.plan.answer(name, changes) for name in self.plan.sources)


def _checks() -> list[str]:
    """Those that judge, but for `layout`: the kernel only ever gets dense copies, so that one could not fail."""
    return [name for name, check in CHECKS.items() if not (check.informs or check.on_request or name == "layout")]


def _is_uniform(array: np.ndarray) -> bool:
    return array.tobytes() == array.flat[:1].tobytes() * array.size
