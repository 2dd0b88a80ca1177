"""The copies of a layer that its samples run on."""

from functools import cached_property

from notebook_harness.checks.oracle import Oracle, own_form
from notebook_harness.core import values
from notebook_harness.core.case import Case
from notebook_harness.core.runner import Runner
from notebook_harness.core.spec import Spec
from notebook_harness.numerics.floats import EPS64

#: Past this many weights, samples share one copy of the layer, since a copy each would fill the memory.
_HEAVY = 2**18


class Runners:
    """Each sample gets its own copy, so that what one case leaves in the layer can't fail another."""

    def __init__(self, spec: Spec, oracle: Oracle | None) -> None:
        self.spec, self.oracle = spec, oracle
        self._originals: dict[tuple[object, ...], Runner] = {}
        #: Whether the own float64 form's backward computes in float64 too; None until that is measured.
        self.exact_backward: bool | None = None
        #: Whether any sample has shown the layer to be random; None until one is asked.
        self.is_random: bool | None = None

    @cached_property
    def on_own_form(self) -> "Runners | None":
        """With the layer's own float64 copy for an oracle, if that truly computes in float64."""
        if self.spec.reference is None:
            return self if self.oracle and not self.oracle.independent and self.oracle.eps == EPS64 else None
        oracle = None if self.spec.subject.independent_reference() else own_form(self.spec)
        return Runners(oracle.spec, oracle) if oracle and oracle.eps == EPS64 else None

    def subject(self, case: Case) -> Runner:
        return _copy_of(self._original(case))

    def unused(self, case: Case) -> Runner:
        """On a copy of the layer that nothing has called."""
        original = self._original(case)
        return original.on(values.layer_for(self.spec, case)) if _is_heavy(original) else _copy_of(original)

    def oracle_runner(self, case: Case) -> Runner:
        assert self.oracle is not None
        if (key := ("oracle", *_key(case))) not in self._originals:
            self._originals[key] = self.oracle.runner(self.unused(case).layer, case.seed)
        return _copy_of(self._originals[key])

    def _original(self, case: Case) -> Runner:
        if (key := _key(case)) not in self._originals:
            self._originals[key] = Runner(values.layer_for(self.spec, case), self.spec, case.seed)
        return self._originals[key]


def _key(case: Case) -> tuple[object, ...]:
    return case.dtype, case.random_weights, case.seed


def _is_heavy(runner: Runner) -> bool:
    return sum(weight.size for weight in runner.weights.values()) > _HEAVY


def _copy_of(runner: Runner) -> Runner:
    return runner if _is_heavy(runner) else runner.on(runner.layer.with_arrays({}))
