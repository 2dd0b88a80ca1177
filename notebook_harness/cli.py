"""The `notebook-harness` command. Exit status: 0 all ok, 1 not ok, 2 a wrong call."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import rich
import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from notebook_harness.checks.trial import Trial
from notebook_harness.core.spec import Spec
from notebook_harness.core.summary import Summary
from notebook_harness.cuda.session import choose_device
from notebook_harness.errors import UsageError
from notebook_harness.runs.doctor import diagnose
from notebook_harness.runs.execution import Job
from notebook_harness.runs.reports import INDEX, write_reports
from notebook_harness.runs.request import Request
from notebook_harness.runs.targets import resolve_all
from notebook_harness.validation.validate import run, selected_checks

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


def _say(text: str) -> None:
    """Users' text is printed as it is, never read as markup."""
    styled = Text(text)
    styled.highlight_regex(r"\b(NOT OK|FAILED|CRASHED|BROKEN)\b", "bold red")
    styled.highlight_regex(r"\b(INCOMPLETE|XFAILED)\b", "bold yellow")
    styled.highlight_regex(r"\b(is ok|PASSED)\b", "green")
    rich.get_console().print(styled, soft_wrap=True)


@contextmanager
def _wrong_calls_exit() -> Iterator[None]:
    try:
        yield
    except (UsageError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None


def _requests(
    targets: list[str] | None, seed: int | None, checks: str | None, case: str | None, device: str | None
) -> list[tuple[Request, Spec]]:
    """Every mistake in the call shows here, before anything runs."""
    choose_device(device)
    names = None if checks is None else [name.strip() for name in checks.split(",") if name.strip()]
    found = []
    for target in resolve_all(targets or []):
        request = Request(target.text, None if target.built_in else str(Path.cwd()), seed, names, case, device)
        spec = request.applied_to(target.spec)
        selected_checks(spec)
        Trial(spec)
        found.append((request, spec))
    return found


@app.command()
def check(
    targets: Targets = None, seed: Seed = None, checks: Checks = None, case: CaseId = None, device: Device = None
) -> None:
    """Run the checks, and print what they find."""
    verdicts: list[bool] = []
    with _wrong_calls_exit():
        for request, spec in _requests(targets, seed, checks, case, device):
            found = run(spec, device, request.target)
            _say("\n" * bool(verdicts) + str(found))
            verdicts.append(found.ok)
    raise typer.Exit(0 if all(verdicts) else 1)


@app.command()
def report(
    targets: Targets = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the reports.")] = Path("reports"),
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Notebooks to run at once. Default: one per core, up to 8.")
    ] = None,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds before a notebook counts as hung.")] = 600,
    seed: Seed = None,
    checks: Checks = None,
    case: CaseId = None,
    device: Device = None,
) -> None:
    """Execute a report notebook for each layer, and write .ipynb, .html and .json, with an index."""
    with _wrong_calls_exit():
        requests = _requests(targets, seed, checks, case, device)
        planned = [
            Job(request, spec.title, tuple(selected_checks(spec)), spec.seed, timeout) for request, spec in requests
        ]
        out.mkdir(parents=True, exist_ok=True)
        with Progress("reports", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()) as progress:
            bar = progress.add_task("", total=len(planned))

            def finished(summary: Summary) -> None:
                _say(
                    "\n  ".join(
                        [summary.verdict, *(f"{r.check}  {r.status.upper()}  {r.headline}" for r in summary.failures)]
                    )
                )
                progress.advance(bar)

            summaries = write_reports(planned, out, jobs or min(os.cpu_count() or 1, 8), finished)
    _say(f"{sum(summary.ok for summary in summaries)} of {len(summaries)} ok: {out / INDEX}.html")
    raise typer.Exit(0 if all(summary.ok for summary in summaries) else 1)


@app.command("list")
def list_targets(targets: Targets = None) -> None:
    """List the built-in layers, or the specs in a file."""
    with _wrong_calls_exit():
        found = resolve_all(targets or [])
    width = max(len(target.text) for target in found)
    for target in found:
        first_line = target.spec.subject.description().partition("\n")[0]
        _say(f"{target.text:{width}}  {first_line}".rstrip())


@app.command()
def doctor() -> None:
    """Try the compiler, the emulator, the GPU and the notebook machinery."""
    states = []
    for diagnosis in diagnose():
        _say(f"{diagnosis.part:10} {diagnosis.state:7} {diagnosis.detail}")
        states.append(diagnosis.state)
    raise typer.Exit(1 if "BROKEN" in states else 0)
