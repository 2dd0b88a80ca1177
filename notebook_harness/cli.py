"""The `notebook-harness` command. Exit status: 0 all ok, 1 not ok, 2 a wrong call."""

import functools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import rich
import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from notebook_harness.core.summary import Summary
from notebook_harness.cuda.session import choose_device
from notebook_harness.errors import UsageError
from notebook_harness.runs import workers
from notebook_harness.runs.doctor import diagnose
from notebook_harness.runs.limits import DEFAULT_SECONDS, Limits
from notebook_harness.runs.planning import INDEX, check_in, make_plan
from notebook_harness.runs.reports import alone_in, write_reports
from notebook_harness.runs.request import Request
from notebook_harness.runs.sandbox import Sandbox
from notebook_harness.validation.report import Report

app = typer.Typer(
    help="Is this layer right? Exit status: 0 all ok, 1 not ok, 2 a wrong call.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Targets = Annotated[
    list[str] | None,
    typer.Argument(help="Built-in names, file.py[:name] or package.module[:name]. Default: every built-in layer."),
]
Seed = Annotated[int | None, typer.Option(min=0, help="The seed of every case. Default: the spec's.")]
Checks = Annotated[str | None, typer.Option(metavar="A,B", help="Run only these checks.")]
CaseId = Annotated[str | None, typer.Option("--case", metavar="ID", help="Run only this case.")]
Device = Annotated[str | None, typer.Option(help="auto, cuda or emulator. Default: NOTEBOOK_HARNESS_DEVICE, or auto.")]
Jobs = Annotated[int | None, typer.Option(min=1, help="Notebooks to run at once. Default: one per core, up to 8.")]
Timeout = Annotated[
    int | None, typer.Option(min=1, metavar="SECONDS", help=f"The time limit of a layer. Default: {DEFAULT_SECONDS}.")
]
Memory = Annotated[
    float | None,
    typer.Option(min=0.01, metavar="GIB", help="The memory limit of a layer. Default: half the machine's."),
]
Template = Annotated[Path | None, typer.Option(metavar="FILE.ipynb", help="Your own notebook, to run for each layer.")]


def _say(text: str) -> None:
    """Users' text is printed as it is, never read as markup."""
    styled = Text(text)
    styled.highlight_regex(r"\b(NOT OK|FAILED|CRASHED|BROKEN)\b", "bold red")
    styled.highlight_regex(r"\b(INCOMPLETE|XFAILED)\b", "bold yellow")
    styled.highlight_regex(r"\b(is ok|PASSED)\b", "green")
    rich.get_console().print(styled, soft_wrap=True)


@contextmanager
def _running() -> Iterator[None]:
    """Ends with a message, and no traceback, on a wrong call, a failing disk or a signal to stop."""

    def stop(number: int, _: object) -> None:
        typer.echo(f"stopped by {signal.Signals(number).name}", err=True)
        raise SystemExit(128 + number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    except (UsageError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _progress(total: int) -> Iterator[Callable[[Summary], None]]:
    with Progress("reports", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), transient=True) as progress:
        bar = progress.add_task("", total=total)

        def finished(summary: Summary) -> None:
            failures = (f"{result.check}  {result.status.upper()}  {result.headline}" for result in summary.failures)
            _say("\n  ".join([summary.verdict, *failures]))
            progress.advance(bar)

        yield finished


def _names(checks: str | None) -> list[str] | None:
    return None if checks is None else [name.strip() for name in checks.split(",") if name.strip()]


@app.command()
def check(
    targets: Targets = None,
    seed: Seed = None,
    checks: Checks = None,
    case: CaseId = None,
    device: Device = None,
    timeout: Timeout = None,
    memory: Memory = None,
) -> None:
    """Run the checks, and print what they find."""
    limits, verdicts = Limits(timeout or DEFAULT_SECONDS, memory), list[bool]()
    with _running(), Sandbox(limits) as sandbox:
        choose_device(device)
        overrides = Request("", None, seed, _names(checks), case, device)
        for job in make_plan(sandbox, targets or [], overrides, limits).jobs:
            found = Report(check_in(sandbox, job))
            _say("\n" * bool(verdicts) + str(found))
            verdicts.append(found.ok)
    raise typer.Exit(0 if all(verdicts) else 1)


@app.command()
def report(
    targets: Targets = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the reports.")] = Path("reports"),
    jobs: Jobs = None,
    seed: Seed = None,
    checks: Checks = None,
    case: CaseId = None,
    device: Device = None,
    timeout: Timeout = None,
    memory: Memory = None,
    template: Template = None,
) -> None:
    """Execute a report notebook for each layer, and write .ipynb, .html and .json, with an index."""
    limits = Limits(timeout or DEFAULT_SECONDS, memory)
    with _running():
        choose_device(device)
        with Sandbox(limits) as sandbox:
            overrides = Request("", None, seed, _names(checks), case, device)
            plan = make_plan(sandbox, targets or [], overrides, limits, template)
        runner = functools.partial(workers.run_locally, count=jobs or workers.default_count())
        with alone_in(out, _say), _progress(len(plan.jobs)) as finished:
            summaries = write_reports(plan.jobs, out, runner, finished)
    _say(f"{sum(summary.ok for summary in summaries)} of {len(summaries)} ok: {out / INDEX}.html")
    raise typer.Exit(0 if all(summary.ok for summary in summaries) else 1)


@app.command("list")
def list_targets(targets: Targets = None) -> None:
    """List the built-in layers, or the specs in a file."""
    with _running(), Sandbox(Limits()) as sandbox:
        plan = make_plan(sandbox, targets or [], Request(""), Limits())
    width = max(len(job.target) for job in plan.jobs)
    for job in plan.jobs:
        _say(
            f"{job.target:{width}}  {f'BROKEN: {job.broken}' if job.broken else plan.descriptions[job.target]}".rstrip()
        )
    raise typer.Exit(1 if any(job.broken for job in plan.jobs) else 0)


@app.command()
def doctor() -> None:
    """Try the compiler, the emulator, the GPU and the notebook machinery."""
    states = []
    for diagnosis in diagnose():
        _say(f"{diagnosis.part:10} {diagnosis.state:7} {diagnosis.detail}")
        states.append(diagnosis.state)
    raise typer.Exit(1 if "BROKEN" in states else 0)
