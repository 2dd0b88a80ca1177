"""The `notebook-harness` command. Exit status: 0 all ok, 1 not ok, 2 a wrong call."""

import functools
import os
import secrets
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from shlex import quote
from typing import Annotated

import rich
import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from notebook_harness.core.summary import Summary
from notebook_harness.cuda.session import DEVICES, choose_device
from notebook_harness.errors import UsageError, unknown
from notebook_harness.runs import cluster, workers
from notebook_harness.runs.doctor import diagnose
from notebook_harness.runs.execution import loading_meanwhile
from notebook_harness.runs.limits import DEFAULT_SECONDS, Limits
from notebook_harness.runs.nightly.archive import Archive
from notebook_harness.runs.nightly.night import Night
from notebook_harness.runs.nightly.settings import DEFAULT_EXTRA_CASES, Settings
from notebook_harness.runs.nightly.summary import since
from notebook_harness.runs.planning import INDEX, check_in, make_plan
from notebook_harness.runs.reports import alone_in, write_reports
from notebook_harness.runs.request import Request
from notebook_harness.runs.sandbox import Sandbox
from notebook_harness.runs.targets import with_inputs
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
    typer.Argument(
        help="Built-in names, file.py[:name], package.module[:name] or model.onnx. Default: every built-in layer."
    ),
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
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run the notebooks on this Dask cluster.")]
Send = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="More files that the cluster's workers need. Repeatable.")
]
Inputs = Annotated[Path | None, typer.Option(metavar="FILE.npz", help="Example inputs for an ONNX model.")]
Pairs = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE.json", help="Check a file's stored pairs on the built-in layers they name. Repeatable."),
]
_CHANGES_PRINTED = 40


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


def _check_pairs(files: list[Path] | None, device: str | None, alone: bool) -> list[bool]:
    """The verdict on these files, if there are any. With no target beside them, the command ends here."""
    if not files:
        return []
    from notebook_harness.runs.pair_files import check_pair_files

    found = check_pair_files(files, device)
    _say(str(found))
    if alone:
        raise typer.Exit(0 if found.ok else 1)
    return [found.ok]


def _checked_device(device: str | None, scheduler: str | None) -> str | None:
    """On a cluster, whether there is a GPU is for the workers to say."""
    if not scheduler:
        choose_device(device)
    elif (device := device or os.environ.get("NOTEBOOK_HARNESS_DEVICE") or None) not in (None, *DEVICES):
        raise unknown("device", device, DEVICES)
    return device


def _runner(jobs: int | None, scheduler: str | None, opened: Sequence[str], send: list[str] | None) -> workers.Runner:
    if scheduler:
        return functools.partial(cluster.run_on_cluster, address=scheduler, opened=opened, send=send or ())
    return functools.partial(workers.run_locally, count=jobs or workers.default_count())


@app.command()
def check(
    targets: Targets = None,
    seed: Seed = None,
    checks: Checks = None,
    case: CaseId = None,
    device: Device = None,
    timeout: Timeout = None,
    memory: Memory = None,
    pairs: Pairs = None,
    inputs: Inputs = None,
) -> None:
    """Run the checks, and print what they find."""
    limits = Limits(timeout or DEFAULT_SECONDS, memory)
    with _running(), Sandbox(limits) as sandbox:
        choose_device(device)
        verdicts = _check_pairs(pairs, device, alone=not targets)
        overrides = Request("", None, seed, _names(checks), case, device)
        for job in make_plan(sandbox, with_inputs(targets or [], inputs), overrides, limits, informing=False).jobs:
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
    scheduler: Scheduler = None,
    send: Send = None,
    pairs: Pairs = None,
    inputs: Inputs = None,
) -> None:
    """Execute a report notebook for each layer, and write .ipynb, .html and .json, with an index."""
    limits = Limits(timeout or DEFAULT_SECONDS, memory)
    with _running():
        verdicts = _check_pairs(pairs, device, alone=not targets)
        overrides = Request("", None, seed, _names(checks), case, _checked_device(device, scheduler))
        with loading_meanwhile(), Sandbox(limits) as sandbox:
            plan = make_plan(sandbox, with_inputs(targets or [], inputs), overrides, limits, template)
        with alone_in(out, _say), _progress(len(plan.jobs)) as finished:
            summaries = write_reports(plan.jobs, out, _runner(jobs, scheduler, plan.opened, send), finished)
    verified = sum(summary.ok and not summary.only_measured for summary in summaries)
    _say(f"{verified} of {len(summaries)} ok: {out / INDEX}.html")
    raise typer.Exit(0 if all(verdicts) and all(summary.ok for summary in summaries) else 1)


@app.command()
def nightly(
    targets: Targets = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where the runs and their history are kept.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Finish the last run, and start no new one.")] = False,
    keep: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Remove the reports of all but the newest N runs.")
    ] = None,
    jobs: Jobs = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Default: a new one, which the run records.")] = None,
    extra_cases: Annotated[
        int | None, typer.Option(min=0, help=f"Random cases beyond the usual sweep. Default: {DEFAULT_EXTRA_CASES}.")
    ] = None,
    checks: Checks = None,
    device: Device = None,
    timeout: Timeout = None,
    memory: Memory = None,
    template: Template = None,
    scheduler: Scheduler = None,
    send: Send = None,
    inputs: Inputs = None,
) -> None:
    """Run a deeper sweep on a new seed, replay earlier failures, and report what changed.

    Defaults come from [tool.notebook-harness] in pyproject.toml.
    """
    with _running():
        settings = Settings.read(
            targets=targets or None,
            out=out,
            keep=keep,
            jobs=jobs,
            extra_cases=extra_cases,
            device=device,
            timeout=timeout,
            memory=memory,
            template=template,
            scheduler=scheduler,
            send=send or None,
            inputs=inputs,
            checks=_names(checks),
        )
        if settings.out is None:
            raise UsageError('nightly needs a folder: give --out DIR, or set out = "DIR" in [tool.notebook-harness]')
        archive = Archive(settings.out)
        with alone_in(archive.folder, _say):
            night = Night.latest(archive) if resume else _start_night(archive, settings, seed)
            left = len(night.unfinished_jobs())
            state = "it has already finished" if night.is_finished else f"{left} of {len(night.jobs)} layers to do"
            _say(f"run {night.run}, seed {night.seed}: {state}")
            try:
                with _progress(left) as finished:
                    night.work(_runner(settings.jobs, settings.scheduler, night.opened, settings.send), finished)
                history, changes = night.conclude()
            except BaseException:
                typer.echo(
                    f"To finish this run: notebook-harness nightly --resume --out {quote(str(archive.folder))}",
                    err=True,
                )
                raise
            if settings.keep:
                archive.prune(settings.keep)
    listed = [str(change) for change in changes[:_CHANGES_PRINTED]] or ["nothing"]
    _say("\n  ".join([f"{since(history)}:", *listed, *["…"] * (len(changes) > _CHANGES_PRINTED)]))
    _say(f"{history[-1].verdict}: {archive.folder / INDEX}.html")
    raise typer.Exit(0 if history[-1].ok else 1)


def _start_night(archive: Archive, settings: Settings, seed: int | None) -> Night:
    seed = secrets.randbelow(2**31) if seed is None else seed
    limits, device = Limits(settings.timeout, settings.memory), _checked_device(settings.device, settings.scheduler)
    overrides = Request("", None, seed, settings.checks, None, device, extra_cases=settings.extra_cases)
    with chdir(settings.folder), Sandbox(limits) as sandbox:
        texts = with_inputs(settings.targets or [], settings.inputs and Path(os.path.relpath(settings.inputs)))
        plan = make_plan(sandbox, texts, overrides, limits, settings.template, forgiving=True)
    return Night.start(archive, plan, seed)


@app.command()
def tune(
    targets: Annotated[list[str], typer.Argument(help="file.py[:name] or package.module[:name] of an nh.Tuning.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the reports.")] = Path("reports/tuning"),
    sample: Annotated[int | None, typer.Option(min=1, help="Try this many configurations, picked at random.")] = None,
    seconds: Annotated[float | None, typer.Option(help="Stop after measuring for this long.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="The seed of the sample. Default: the tuning's.")] = None,
    cache: Annotated[Path | None, typer.Option(metavar="FILE", help="Where measurements are kept.")] = None,
    device: Device = None,
    timeout: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="The time limit of a configuration, and of the notebook.")
    ] = DEFAULT_SECONDS,
    memory: Memory = None,
) -> None:
    """Find the configurations of a kernel that are right and within an error budget, and on a GPU the fastest."""
    from notebook_harness.runs.tuning import TuningRequest, write_tunings

    verdicts: list[bool] = []
    with _running(), alone_in(out, _say):
        choose_device(device)
        overrides = TuningRequest("", None, device, seed, sample, seconds, str(cache.absolute()) if cache else None)
        for summary, page in write_tunings(targets, overrides, Limits(timeout, memory), out):
            _say("\n" * bool(verdicts) + f"{summary.results[0].message}\nreport: {page}")
            verdicts.append(summary.ok)
    raise typer.Exit(0 if all(verdicts) else 1)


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
