"""`check`, `report`, `tune`, `list` and `doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from notebook_harness.cli.options import (
    CaseId,
    Checks,
    Device,
    Inputs,
    Jobs,
    Memory,
    Pairs,
    Scheduler,
    Seed,
    Send,
    Targets,
    Template,
    Timeout,
    checked_device,
    choose_runner,
    split_names,
)
from notebook_harness.cli.terminal import progress_bar, running, say
from notebook_harness.cuda.session import choose_device
from notebook_harness.runs.doctor import diagnose
from notebook_harness.runs.process.limits import DEFAULT_SECONDS, Limits
from notebook_harness.runs.process.sandbox import Sandbox
from notebook_harness.runs.reports.execution import loading_meanwhile
from notebook_harness.runs.reports.folder import alone_in, write_reports
from notebook_harness.runs.reports.planning import INDEX, check_in, make_plan
from notebook_harness.runs.request import Request
from notebook_harness.runs.targets import with_inputs
from notebook_harness.validation.report import Report


def _check_pairs(files: list[Path] | None, device: str | None, alone: bool) -> list[bool]:
    """The verdict on these files, if there are any. With no target beside them, the command ends here."""
    if not files:
        return []
    from notebook_harness.runs.pair_files import check_pair_files

    found = check_pair_files(files, device)
    say(str(found))
    if alone:
        raise typer.Exit(0 if found.ok else 1)
    return [found.ok]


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
    with running(), Sandbox(limits) as sandbox:
        choose_device(device)
        verdicts = _check_pairs(pairs, device, alone=not targets)
        overrides = Request("", None, seed, split_names(checks), case, device)
        for job in make_plan(sandbox, with_inputs(targets or [], inputs), overrides, limits, informing=False).jobs:
            found = Report(check_in(sandbox, job))
            say("\n" * bool(verdicts) + str(found))
            verdicts.append(found.ok)
    raise typer.Exit(0 if all(verdicts) else 1)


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
    with running():
        verdicts = _check_pairs(pairs, device, alone=not targets)
        overrides = Request("", None, seed, split_names(checks), case, checked_device(device, scheduler))
        with loading_meanwhile(), Sandbox(limits) as sandbox:
            plan = make_plan(sandbox, with_inputs(targets or [], inputs), overrides, limits, template)
        with alone_in(out, say), progress_bar(len(plan.jobs)) as finished:
            summaries = write_reports(plan.jobs, out, choose_runner(jobs, scheduler, plan.opened, send), finished)
    verified = sum(summary.ok and not summary.only_measured for summary in summaries)
    say(f"{verified} of {len(summaries)} ok: {out / INDEX}.html")
    raise typer.Exit(0 if all(verdicts) and all(summary.ok for summary in summaries) else 1)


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
    with running(), alone_in(out, say):
        choose_device(device)
        overrides = TuningRequest("", None, device, seed, sample, seconds, str(cache.absolute()) if cache else None)
        for summary, page in write_tunings(targets, overrides, Limits(timeout, memory), out):
            say("\n" * bool(verdicts) + f"{summary.results[0].message}\nreport: {page}")
            verdicts.append(summary.ok)
    raise typer.Exit(0 if all(verdicts) else 1)


def list_targets(targets: Targets = None) -> None:
    """List the built-in layers, or the specs in a file."""
    with running(), Sandbox(Limits()) as sandbox:
        plan = make_plan(sandbox, targets or [], Request(""), Limits())
    width = max(len(job.target) for job in plan.jobs)
    for job in plan.jobs:
        say(
            f"{job.target:{width}}  {f'BROKEN: {job.broken}' if job.broken else plan.descriptions[job.target]}".rstrip()
        )
    raise typer.Exit(1 if any(job.broken for job in plan.jobs) else 0)


def doctor() -> None:
    """Try the compiler, the emulator, the GPU and the notebook machinery."""
    states = []
    for diagnosis in diagnose():
        say(f"{diagnosis.part:10} {diagnosis.state:7} {diagnosis.detail}")
        states.append(diagnosis.state)
    raise typer.Exit(1 if "BROKEN" in states else 0)
