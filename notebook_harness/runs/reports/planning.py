"""From targets to jobs. A target's code runs only in a sandbox, even to be imported."""

import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from notebook_harness.core.spec import Spec
from notebook_harness.core.summary import Summary
from notebook_harness.errors import UsageError
from notebook_harness.files import safe_stem
from notebook_harness.runs import targets
from notebook_harness.runs.process.limits import Limits
from notebook_harness.runs.process.sandbox import DiedError, Sandbox
from notebook_harness.runs.reports.execution import Job
from notebook_harness.runs.request import Request
from notebook_harness.validation.validate import selected_checks

INDEX = "index"


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    #: The first line of each layer's description, by target.
    descriptions: dict[str, str]
    #: The files that the targets read while they were imported.
    opened: list[str]


def make_plan(
    sandbox: Sandbox,
    texts: Sequence[str],
    overrides: Request,
    limits: Limits,
    template: Path | None = None,
    forgiving: bool = False,
    informing: bool = True,
) -> Plan:
    """Every mistake in the call shows here, before anything runs.

    A target that kills the sandbox becomes a job that can only crash. If `forgiving`, so does one that raises.
    """
    chosen = _checked_template(template) if template else None
    jobs: dict[str, Job] = {}
    descriptions, opened, taken = {}, set(), {INDEX}
    for text in texts or [""]:
        try:
            found = sandbox.call(_inspect, asdict(replace(overrides, target=text)), forgiving, informing)
        except DiedError as error:
            found = {"broken": f"importing {text} failed: {error}"}
        if "broken" in found:
            jobs[text] = Job(text, {"target": text}, seed=overrides.seed or 0, broken=found["broken"])
        for spec in found.get("specs", ()):
            request = replace(overrides, target=spec["target"], folder=None if spec["built_in"] else str(Path.cwd()))
            jobs[request.target] = Job(
                spec["name"], asdict(request), chosen or spec["template"], tuple(spec["checks"]), spec["seed"], limits
            )
            descriptions[request.target] = spec["description"]
        opened.update(found.get("opened", ()))
    return Plan([replace(job, stem=safe_stem(job.name, taken)) for job in jobs.values()], descriptions, sorted(opened))


def check_in(sandbox: Sandbox, job: Job) -> Summary:
    """Runs a job's checks with no notebook."""
    if job.broken:
        return job.after_crash(job.broken)
    try:
        return Summary.from_json(sandbox.call(_check, job.parameters))
    except DiedError as error:
        return job.after_crash(str(error), sandbox.journal)


def _checked_template(path: Path) -> str:
    from notebook_harness.notebook.export import read_notebook

    try:
        cells = read_notebook(path.read_text(encoding="utf-8")).cells
    except (UsageError, UnicodeDecodeError) as error:
        raise UsageError(f"the template {path} can't be read: {error}") from None
    if not any("parameters" in cell.metadata.get("tags", ()) for cell in cells):
        raise UsageError(f'the template {path} has no cell tagged "parameters". Tag the one that sets `target`.')
    return str(path.resolve())


# The rest runs inside the sandbox.

_imported: dict[str, targets.AnySpec] = {}
_opened: set[str] = set()


def _note_reads(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(arguments[0], str | os.PathLike):
        _opened.add(os.path.abspath(arguments[0]))  # noqa: PTH100 (it must not touch the disk)


def _inspect(parameters: dict[str, Any], forgiving: bool, informing: bool) -> dict[str, Any]:
    request, specs = Request(**parameters), []
    if not _opened:
        sys.addaudithook(_note_reads)
    try:
        found = targets.resolve_all([request.target] if request.target else [])
    except targets.FailedImport as error:
        if forgiving:
            return {"broken": str(error)}
        raise
    for target in found:
        _imported[target.text], spec = target.spec, request.applied_to(target.spec)
        checks = targets.planned_checks(spec)
        specs.append(
            {
                "target": target.text,
                "built_in": target.built_in,
                "name": spec.title,
                "checks": selected_checks(spec, informing) if isinstance(spec, Spec) else checks,
                "seed": int(spec.seed),
                "template": target.template,
                "description": target.description.partition("\n")[0],
            }
        )
    return {"specs": specs, "opened": [path for path in _opened if path.startswith(str(Path.cwd()))]}


def _check(parameters: dict[str, Any]) -> dict[str, Any]:
    request = Request(**parameters)
    return request.validate(_imported.get(request.target), informing=False).summary.to_json()
