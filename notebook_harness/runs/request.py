"""One spec to validate, with the command line's overrides, in a form that can cross into a notebook."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from notebook_harness.core.spec import Spec
from notebook_harness.errors import UsageError
from notebook_harness.notebook.output import NotebookOutput
from notebook_harness.notebook.sections import write_report
from notebook_harness.runs import targets
from notebook_harness.validation.report import Report
from notebook_harness.validation.validate import run


@dataclass(frozen=True)
class Request:
    """Its fields are the parameters of templates/layer.ipynb. None leaves a choice to the spec."""

    target: str
    #: Where `target` is looked for, and the layer runs.
    folder: str | None = None
    seed: int | None = None
    checks: list[str] | None = None
    case: str | None = None
    device: str | None = None

    def applied_to(self, spec: Spec) -> Spec:
        overrides: dict[str, Any] = {"seed": self.seed, "checks": self.checks, "case": self.case}
        return replace(spec, **{option: value for option, value in overrides.items() if value is not None})

    def validate(self) -> Report:
        with contextlib.chdir(self.folder or Path.cwd()):
            found = targets.resolve(self.target)
            if len(found) > 1:
                raise UsageError(f"a notebook takes one spec. Choose from: {', '.join(t.text for t in found)}.")
            return run(self.applied_to(found[0].spec), self.device, self.target)


def show(report: Report) -> None:
    """Displays the whole report in the running notebook."""
    write_report(NotebookOutput(title=report.name), report.summary)
