"""One validation in progress: the spec, and what its checks share."""

import shlex
from dataclasses import replace
from functools import cached_property

from notebook_harness.checks.oracle import Oracle, find_oracle, float64_form
from notebook_harness.checks.sample import Sample
from notebook_harness.core import sweep
from notebook_harness.core.case import Case
from notebook_harness.core.spec import Spec
from notebook_harness.cuda.session import LaunchRecord
from notebook_harness.numerics.tolerance import Arrays

#: Options that a variant takes from the spec that holds it.
_INHERITED = ("precision", "tolerance", "bitwise", "seed")


class Trial:
    def __init__(self, spec: Spec, target: str = "") -> None:
        """Raises for a mistake in the spec. Nothing of the layer runs yet."""
        self.spec, self.target = spec, target
        self.launches: list[LaunchRecord] = []
        inherited = {option: getattr(spec, option) for option in _INHERITED}
        self._specs = {"": spec, **{name: replace(variant, **inherited) for name, variant in spec.variants.items()}}
        self._oracles: dict[str, Oracle | None] = {}
        for variant in self._specs.values():
            if variant.reference is not None:
                float64_form(variant, variant.subject)
        self.cases, self.edge_cases = sweep.cases(spec), sweep.edge_cases(spec)

    def oracle(self, variant: str = "") -> Oracle | None:
        if variant not in self._oracles:
            self._oracles[variant] = find_oracle(self._specs[variant])
        return self._oracles[variant]

    def sample(self, case: Case, inputs: Arrays | None = None) -> Sample:
        return Sample(self._specs[case.variant], case, self.oracle(case.variant), inputs)

    @cached_property
    def _all_samples(self) -> list[Sample]:
        return [self.sample(case) for case in self.cases]

    @property
    def samples(self) -> list[Sample]:
        """The ordinary cases that lie in the layer's domain, the plainest first."""
        return [sample for sample in self._all_samples if not sample.outside_domain]

    @property
    def dropped(self) -> list[Sample]:
        return [sample for sample in self._all_samples if sample.outside_domain]

    def rerun(self, check: str, case: str) -> str:
        """The line that runs one check on one case again."""
        seed = self.spec.seed
        if self.target:
            words = ["notebook-harness", "check", self.target, "--checks", check]
            return shlex.join(words + ["--case", case] * bool(case) + ["--seed", str(seed)] * bool(seed))
        options = [f"checks=[{check!r}]", *[f"case={case!r}"] * bool(case), *[f"seed={seed}"] * bool(seed)]
        return f"nh.validate(..., {', '.join(options)})"
