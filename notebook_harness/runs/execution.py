"""Executes one report notebook with papermill, and survives whatever happens to its kernel."""

import json
import logging
import os
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from notebook_harness.core.result import Result, Status
from notebook_harness.core.summary import Summary
from notebook_harness.files import shipped
from notebook_harness.notebook.output import NotebookOutput
from notebook_harness.notebook.sections import write_report
from notebook_harness.runs.request import Request


@dataclass(frozen=True)
class Job:
    request: Request
    name: str
    checks: tuple[str, ...]
    seed: int
    timeout: int

    def crashed(self, cause: str) -> Summary:
        results = tuple(Result(check, Status.CRASHED, f"no result: {cause}") for check in self.checks)
        return Summary(self.name, results, seed=self.seed, target=self.request.target)


@dataclass(frozen=True)
class Outcome:
    """The files come back as content, since a worker may share no disk with its caller."""

    summary: Summary
    files: dict[str, str]


def execute(job: Job) -> Outcome:
    from notebook_harness.notebook import export

    with tempfile.TemporaryDirectory(prefix="nh") as scratch:
        saved = Path(scratch) / "report.ipynb"
        cause = _run_papermill(job, saved)
        notebook = export.read_notebook(saved.read_text(encoding="utf-8")) if saved.exists() else None
    # After a time-out or an exit, papermill shows every cell as completed. Only the closing record can be trusted.
    summary = export.stored_summary(notebook) if notebook and not cause else None
    if summary is None:
        return crashed(job, cause or "the notebook stopped before its last cell, as after sys.exit()", notebook)
    return _outcome(summary, notebook)


def crashed(job: Job, cause: str, partial: Any = None) -> Outcome:
    """A report that opens with the crash, followed by whatever the notebook got to."""
    summary, log = job.crashed(cause), NotebookOutput(display=False)
    write_report(log, summary)
    notebook = log.to_notebook()
    if partial:
        partial.cells[:0] = notebook.cells
    return _outcome(summary, partial or notebook)


def _outcome(summary: Summary, notebook: Any) -> Outcome:
    from notebook_harness.notebook import export

    for scratch_path in ("input_path", "output_path"):
        notebook.metadata.get("papermill", {}).pop(scratch_path, None)
    files = {
        ".ipynb": export.to_text(notebook),
        ".html": export.to_html(notebook, summary.name),
        ".json": json.dumps(summary.to_json(), indent=1, allow_nan=False),
    }
    return Outcome(summary, files)


def _run_papermill(job: Job, output: Path) -> str:
    """Why the notebook didn't finish; empty if it did."""
    import papermill
    from nbclient.exceptions import CellTimeoutError, DeadKernelError

    logging.getLogger("papermill").setLevel(logging.CRITICAL)  # the report gives the cause
    # papermill passes both paths through str.format.
    paths = (str(path).replace("{", "{{").replace("}", "}}") for path in (shipped("templates") / "layer.ipynb", output))
    try:
        papermill.execute_notebook(
            *paths,
            parameters=asdict(job.request),
            progress_bar=False,
            request_save_on_cell_execute=False,
            kernel_manager_class=kernel_manager(output.parent),
            execution_timeout=job.timeout,
            shutdown_kernel="immediate",
        )
    except CellTimeoutError:
        return f"the notebook was still running after {job.timeout} s, and was stopped (--timeout sets the limit)"
    except DeadKernelError:
        return "the notebook's kernel died, as it does on a segmentation fault, os._exit() or running out of memory"
    except papermill.PapermillExecutionError as error:
        return f"the notebook raised {error.ename}: {error.evalue}"
    return ""


def kernel_manager(sockets: Path) -> type:
    """Runs this interpreter whatever kernelspecs are installed, over sockets that no parallel run can take."""
    from jupyter_client.kernelspec import KernelSpec
    from jupyter_client.manager import AsyncKernelManager

    class ThisInterpreter(AsyncKernelManager):
        def __init__(self, **settings: Any) -> None:
            local = {"transport": "ipc", "ip": str(sockets / "k")} if os.name == "posix" else {}
            super().__init__(**{**settings, **local})

        @property
        def kernel_spec(self) -> KernelSpec:
            argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
            return KernelSpec(argv=argv, language="python")

    return ThisInterpreter
