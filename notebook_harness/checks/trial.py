"""One validation in progress: the spec, and what its checks share."""

import contextlib
import copy
import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from notebook_harness.checks import domain, progress
from notebook_harness.checks.oracle import Oracle, find_oracle, float64_form
from notebook_harness.checks.runners import Runners
from notebook_harness.checks.sample import Sample
from notebook_harness.core import sweep
from notebook_harness.core.case import Case
from notebook_harness.core.result import Result
from notebook_harness.core.spec import Spec
from notebook_harness.cuda import session
from notebook_harness.cuda.session import LaunchRecord
from notebook_harness.numerics.tolerance import Arrays

#: Options that a variant takes from the spec that holds it.
_INHERITED = ("precision", "tolerance", "bitwise", "seed")
_OTHER_EPSILON = "the layer seems to use its dtype's epsilon, so its float64 copy is another function; pass reference="


class Trial:
    def __init__(self, spec: Spec, target: str = "") -> None:
        """Raises for a mistake in the spec. Nothing of the layer runs yet."""
        self.spec, self.target = spec, target
        self.launches: list[LaunchRecord] = []
        #: Runs a check by name. With it, failures are shrunk.
        self.run_check: Callable[[str, Trial], Result] | None = None
        #: Set while shrinking, when it only matters whether a case fails.
        self.in_a_hurry = False
        inherited = {option: getattr(spec, option) for option in _INHERITED}
        self._specs = {"": spec, **{name: replace(variant, **inherited) for name, variant in spec.variants.items()}}
        self._runners: dict[str, Runners] = {}
        for variant in self._specs.values():
            if variant.reference is not None:
                float64_form(variant, variant.subject)
        self.cases, self.edge_cases = sweep.cases(spec), sweep.edge_cases(spec)
        self._plainest = {c.variant + c.dtype: c.id for c in reversed(self.cases) if c.values == "normal"}

    def narrowed(self, cases: list[Case], in_a_hurry: bool = False) -> "Trial":
        """The same validation on other cases, with a launch log of its own."""
        other = copy.copy(self)
        for cached in ("_all_samples", "_dropped"):
            vars(other).pop(cached, None)
        other.cases, other.edge_cases, other.launches = cases, [], []
        other.run_check, other.in_a_hurry = None, in_a_hurry
        return other

    def _runners_of(self, variant: str) -> Runners:
        if variant not in self._runners:
            self._runners[variant] = Runners(self._specs[variant], find_oracle(self._specs[variant]))
        return self._runners[variant]

    def oracle(self, variant: str = "") -> Oracle | None:
        return self._runners_of(variant).oracle

    def sample(self, case: Case, inputs: Arrays | None = None) -> Sample:
        runners = self._runners_of(case.variant)
        return Sample(runners.spec, case, runners.oracle, inputs, runners)

    @cached_property
    def _all_samples(self) -> list[Sample]:
        samples = [self.sample(case) for case in self.cases]
        # The first answer is taken before any other case runs, so `purity` can see what those leave behind.
        for first in samples[:1]:
            progress.tell().case_started(first.case)
            with contextlib.suppress(Exception, SystemExit), session.using(case=first.case.id):
                _ = first.outside_domain or first.outputs
        return samples

    @cached_property
    def _dropped(self) -> list[Sample]:
        samples = self._all_samples
        # The plainest case is judged whatever it shows, so a fault that is everywhere can't pass for an epsilon.
        for sample in samples if len(samples) > 1 else ():
            progress.tell().case_started(sample.case)  # consulting the reference can be the slowest part of a run
            if (
                sample.case.id != self._plainest.get(sample.case.variant + sample.case.dtype)
                and not sample.outside_domain
            ):
                sample.outside_domain = _OTHER_EPSILON * domain.epsilon_follows_dtype(sample)
        ran = [sample.case for sample in samples if not sample.oracle_error or len(samples) == 1]
        return [sample for sample in samples if sample.outside_domain and not domain.is_accident(sample, ran)]

    @property
    def samples(self) -> list[Sample]:
        """The ordinary cases that lie in the layer's domain, the plainest first."""
        return [sample for sample in self._all_samples if sample not in self._dropped]

    @property
    def dropped(self) -> list[Sample]:
        return list(self._dropped)

    def rerun(self, check: str, case: str) -> str:
        """The line that runs one check on one case again."""
        seed = self.spec.seed
        if self.target:
            words = ["notebook-harness", "check", self.target, "--checks", check]
            return shlex.join(words + ["--case", case] * bool(case) + ["--seed", str(seed)] * bool(seed))
        options = [f"checks=[{check!r}]", *[f"case={case!r}"] * bool(case), *[f"seed={seed}"] * bool(seed)]
        return f"nh.validate(..., {', '.join(options)})"
