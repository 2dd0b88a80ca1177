"""One failing case: its arrays, and a way into the code that got it wrong."""

import sys
from dataclasses import dataclass, field, replace
from types import FrameType, TracebackType
from typing import Any

import numpy as np

from notebook_harness.core.case import Case
from notebook_harness.core.result import Finding, Result, Status
from notebook_harness.core.spec import Spec
from notebook_harness.cuda import session
from notebook_harness.errors import UsageError
from notebook_harness.judging import progress
from notebook_harness.judging.backward import backward_at
from notebook_harness.judging.validation import Validation
from notebook_harness.notebook import tensors
from notebook_harness.validation.frames import is_users
from notebook_harness.validation.staleness import refuse_stale
from notebook_harness.validation.summarising import summarise

#: A frame, with the instruction and the line that it had reached.
_Stop = tuple[FrameType, int, int]


@dataclass(frozen=True)
class Failure:
    check: str
    finding: Finding
    spec: Spec | None = field(default=None, repr=False)
    device: str | None = None

    def __repr__(self) -> str:
        return f"{self.check}  {self.finding.status.upper()}  {self.finding}" + (
            f"\n  case: {self.case}" if self.case else ""
        )

    @property
    def case(self) -> str:
        return self.finding.case

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        """By the names that messages use, such as "input 0". Weights are among them."""
        return tensors.inputs(self.finding)

    @property
    def got(self) -> np.ndarray | None:
        """None, like `expected` and `allowed`, where the case ended before anything was compared."""
        return self.finding.arrays.get(tensors.GOT)

    @property
    def expected(self) -> np.ndarray | None:
        return self.finding.arrays.get(tensors.EXPECTED)

    @property
    def allowed(self) -> np.ndarray | None:
        return self.finding.arrays.get(tensors.ALLOWED)

    @property
    def worst(self) -> tuple[int, ...] | None:
        """The index of the element that is furthest past its allowed error."""
        return tensors.worst_index(self.finding)

    def rerun(self) -> Result:
        """Runs this check on this case again. If it still fails this raises, so that `%debug` stops in your code.

        An exception of the layer's, or a kernel's fault, is raised as it was. After a wrong answer, the AssertionError
        comes from the line that returned it, with that function's variables intact.
        """
        __tracebackhide__ = True
        if self.spec is None:
            raise UsageError(
                "a report that was loaded from a file, or of a whole model, can't rerun: use its rerun line"
            )
        refuse_stale(self.spec, "Make the spec and validate it again, then rerun a failure of that report.")
        spec = replace(self.spec, checks=[self.check], require=(), expect={}, case=self._runnable_case(self.spec))
        with progress.listening(catcher := _Catcher()):
            (result,) = summarise(spec, self.device).results
        if not result.status.is_failure:
            return result
        if catcher.errors and (self.finding.status == Status.CRASHED or self.got is None):
            error = next((e for e in catcher.errors if self.finding.headline in str(e)), catcher.errors[0])
            raise error.with_traceback(_traceback(_users_stops(error.__traceback__)) or error.__traceback__)
        raise AssertionError(str(result)).with_traceback(_traceback(self._returns(spec)))

    def _runnable_case(self, spec: Spec) -> str | None:
        """A stored pair, for one, is no case of the sweep."""
        try:
            Validation(spec.subject.covering(replace(spec, case=self.case)))
        except UsageError:
            return spec.case
        return self.case

    def _returns(self, spec: Spec) -> list[_Stop]:
        """Where the user's `forward`, or for a wrong gradient their `backward`, returns on this case."""
        if not spec.case:
            return []
        point, stops = Validation(spec.subject.covering(spec)).point(Case.parse(spec.case, spec.seed)), list[_Stop]()
        caller = sys._getframe()

        def note(frame: FrameType, event: str, _: Any) -> None:
            if event == "return" and is_users(frame.f_code.co_filename) and not _inside_users(frame, caller):
                stops.append((frame, frame.f_lasti, frame.f_lineno))

        with np.errstate(all="ignore"), session.using(device=self.device, log=[]):
            backward = self.check == "differential" or "gradient" in self.finding.headline
            arguments = (point.arrays, backward_at(point).upstream) if backward else (point.arrays,)
            before = sys.getprofile()
            sys.setprofile(note)
            try:
                (point.runner.gradients if backward else point.runner.forward)(*arguments)
            except Exception:  # the diagnosis is still worth raising
                return []
            finally:
                sys.setprofile(before)
        wanted = "backward" if backward else "forward"
        return ([stop for stop in stops if stop[0].f_code.co_name == wanted] or stops)[-1:]


class _Catcher(progress.Listener):
    def __init__(self) -> None:
        self.errors: list[BaseException] = []

    def raised(self, error: BaseException) -> None:
        self.errors.append(error)


def _inside_users(frame: FrameType, outermost: FrameType) -> bool:
    outer = frame.f_back
    while outer and outer is not outermost:
        if is_users(outer.f_code.co_filename):
            return True
        outer = outer.f_back
    return False


def _users_stops(traceback: TracebackType | None) -> list[_Stop]:
    stops = []
    while traceback:
        if is_users(traceback.tb_frame.f_code.co_filename):
            stops.append((traceback.tb_frame, traceback.tb_lasti, traceback.tb_lineno))
        traceback = traceback.tb_next
    return stops


def _traceback(stops: list[_Stop]) -> TracebackType | None:
    """A debugger stops in the last of these."""
    traceback = None
    for stop in reversed(stops):
        traceback = TracebackType(traceback, *stop)
    return traceback
