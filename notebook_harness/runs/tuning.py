"""`notebook-harness tune`: fills the cache in a sandbox, with a progress bar, then executes templates/tuning.ipynb."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from notebook_harness.core.summary import Summary
from notebook_harness.cuda import session
from notebook_harness.cuda.virtual import switch
from notebook_harness.errors import IncompleteError, UsageError, unknown
from notebook_harness.files import safe_stem
from notebook_harness.notebook.screen import report_path
from notebook_harness.notebook.scrubbing import Scrubber
from notebook_harness.runs import places, targets
from notebook_harness.runs.collecting import collect
from notebook_harness.runs.process.limits import Limits
from notebook_harness.runs.process.sandbox import DiedError, Sandbox
from notebook_harness.runs.reports.execution import Job, crashed, execute
from notebook_harness.runs.reports.folder import ReportFolder
from notebook_harness.runs.reports.workers import Outcomes
from notebook_harness.tuning.cache import Cache
from notebook_harness.tuning.search import Searcher, progress_bar
from notebook_harness.tuning.spec import Tuning
from notebook_harness.tuning.views import VALIDATION_PAGE, write_tuning

if TYPE_CHECKING:
    from notebook_harness.tuning.frame import TuningFrame

#: How long the sandbox measures before it reports its progress. The time limit applies to each such step.
_STEP_SECONDS = 0.25


@dataclass(frozen=True)
class TuningRequest:
    """Its fields are the parameters of templates/tuning.ipynb. None leaves a choice to the `Tuning`."""

    target: str
    #: Where `target` is looked for, and the search runs.
    folder: str | None = None
    device: str | None = None
    seed: int | None = None
    sample: int | None = None
    seconds: float | None = None
    cache: str | None = None

    @classmethod
    def of(cls, variables: Mapping[str, Any]) -> Self:
        return cls(**{field.name: variables[field.name] for field in fields(cls) if field.name in variables})

    def tunings(self) -> dict[str, Tuning]:
        """By the target that names each alone."""
        target = places.expanded(self.target)
        targets.check_not_empty(target)
        with targets.its_imports(target, afresh=True):
            module, home, wanted = targets.import_home(target)
            variables = collect(module, Tuning)
        found: dict[str, Tuning] = {}
        for variable, listed in variables.items():
            for number, tuning in enumerate(listed, 1):
                is_alone = vars(module).get(variable) is tuning
                name = Scrubber().text(tuning.name or (variable if is_alone else f"{variable}-{number}"))
                if tuning not in found.values():
                    found[name if name not in found else f"{name}-{len(found) + 1}"] = tuning
        if not found:
            raise UsageError(f"{home} has nothing to tune. Add, at the top level: search = nh.Tuning(kernel, ...)")
        held = variables.get(wanted, ())
        chosen = [n for n, tuning in found.items() if wanted in ("", n) or any(tuning is item for item in held)]
        if not chosen:
            raise unknown(f"tuning in {home}:", wanted, found)
        cache = self.cache and places.expanded(self.cache)
        given = {"seed": self.seed, "sample": self.sample, "seconds": self.seconds, "cache": cache}
        overrides: dict[str, Any] = {option: value for option, value in given.items() if value is not None}
        return {f"{home}:{name}": replace(found[name], name=name, **overrides) for name in chosen}

    def tune(self) -> "TuningFrame":
        from notebook_harness.tuning.frame import tune

        with contextlib.chdir(places.located(self.folder)), switch.for_device(self.device):
            if len(found := self.tunings()) > 1:
                raise UsageError(f"a notebook takes one tuning. Choose from: {', '.join(found)}.")
            with targets.its_imports(places.expanded(self.target)):
                return tune(next(iter(found.values())), device=self.device, progress=False)


def show(results: "TuningFrame") -> None:
    """Displays the whole tuning report in the running notebook."""
    # After Run All, a page of that name belongs to the command's report.
    kept = Path(f"{safe_stem(results.search.name)}_files", VALIDATION_PAGE).exists() and not report_path()
    write_tuning(results.search, attaching=not kept)


def write_tunings(
    texts: Sequence[str], overrides: TuningRequest, limits: Limits, out: Path
) -> Iterator[tuple[Summary, Path]]:
    """Gives each search's verdict and page. Every mistake that planning can show is raised before any search runs."""
    with Sandbox(limits) as sandbox:
        jobs: dict[str, Job] = {}
        for text in texts:
            target = places.from_folder(places.expanded(text), Path.cwd())
            jobs |= _jobs(sandbox, replace(overrides, target=target, folder=str(Path.cwd())), limits)

        def search(placed: Sequence[Job]) -> Outcomes:
            for job in placed:
                cause = job.broken or _fill_cache(sandbox, job)
                yield job, crashed(job, cause) if cause else execute(job)

        folder = ReportFolder(out, indexed=False)
        for job, outcome in folder.fill(folder.place(list(jobs.values()), [VALIDATION_PAGE]), search):
            yield outcome.summary, out / f"{job.stem}.html"


def _jobs(sandbox: Sandbox, request: TuningRequest, limits: Limits) -> dict[str, Job]:
    def job(name: str, target: str, broken: str = "") -> Job:
        parameters = asdict(replace(request, target=target))
        return Job(name, parameters, "tuning.ipynb", ("tuning",), limits=limits, broken=broken)

    sandbox.reserve_for(targets.home_of(request.target))
    try:
        return {target: job(name, target) for target, name in sandbox.call(_plan, asdict(request)).items()}
    except DiedError as error:
        name = places.published_target(request.target, request.folder)
        return {request.target: job(name, request.target, f"importing {request.target} failed: {error}")}


def _fill_cache(sandbox: Sandbox, job: Job) -> str:
    """Why the search stopped short; empty if it didn't."""
    sandbox.reserve_for(targets.home_of(job.target))
    with progress_bar(wanted=True) as bar:
        task = bar.add_task(f"tuning {job.name}", total=None)
        try:
            while step := sandbox.call(_step, job.parameters):
                if "stopped" in step:
                    return str(step["stopped"])
                bar.update(task, **step, refresh=True)
        except DiedError as error:
            return f"{error}. What was measured is in the cache, and the next run resumes from there."
    return ""


# The rest runs inside the sandbox.

_searches: dict[str, Iterator[dict[str, Any]]] = {}


def _plan(parameters: dict[str, Any]) -> dict[str, str]:
    request = TuningRequest(**parameters)
    switch.for_device(request.device)  # for as long as this process lives
    tunings = request.tunings()
    with targets.its_imports(request.target):
        _searches.update({target: _steps(Searcher(tuning, request.device)) for target, tuning in tunings.items()})
    return {target: tuning.title for target, tuning in tunings.items()}


def _step(parameters: dict[str, Any]) -> dict[str, Any] | None:
    if parameters["target"] not in _searches:  # the sandbox has been ended since, or has died
        _plan(parameters)
    try:
        with targets.its_imports(parameters["target"]), session.using(device=parameters["device"]):
            return next(_searches[parameters["target"]], None)
    except IncompleteError as error:
        return {"stopped": str(error)}


def _steps(searcher: Searcher) -> Iterator[dict[str, Any]]:
    if searcher.path is None:  # nothing could be kept, so the notebook does all the work
        return
    with Cache(searcher.path) as cache:
        due = 0.0
        for done, _ in enumerate(searcher.rows(cache), 1):
            if time.monotonic() > due:
                yield {"completed": done, "total": len(searcher.plans)}
                due = time.monotonic() + _STEP_SECONDS
