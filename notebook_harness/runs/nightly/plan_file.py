"""A night's jobs as plan.json holds them, for `--resume`. Version 1 had absolute paths, which are still read."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from notebook_harness.notebook.scrubbing import Scrubber
from notebook_harness.runs import places
from notebook_harness.runs.process.limits import Limits
from notebook_harness.runs.reports.execution import Job

FORMAT_VERSION = 2


def encode(jobs: Sequence[Job], opened: Sequence[str], run_folder: Path) -> dict[str, Any]:
    """Files are named from `home`, the folder that the targets were looked for in."""
    home = next((job.folder for job in jobs if job.folder), None) or str(Path.cwd())

    def encoded(job: Job) -> dict[str, Any]:
        is_own = Path(job.template).is_absolute()
        return asdict(job) | {
            "parameters": job.parameters | job.saved_in(run_folder).published,
            "template": f"./{places.published_file(job.template, home)}" if is_own else job.template,
            "broken": job.broken and Scrubber(home, places.aliases_in(job.target)).text(job.broken),
        }

    files = [places.published_file(file, home) for file in opened]
    return {"home": places.published(home, run_folder), "opened": files, "jobs": list(map(encoded, jobs))}


def decode(record: dict[str, Any], run_folder: Path) -> tuple[list[Job], list[str]]:
    """The jobs, and the files that their targets opened."""

    def path_of(file: str) -> str:
        return str(places.located(record.get("home"), run_folder) / places.expanded(file))

    def decoded(job: dict[str, Any]) -> Job:
        parameters = job["parameters"] | {"target": places.expanded(job["parameters"]["target"])}
        if parameters.get("folder"):
            parameters["folder"] = str(places.located(parameters["folder"], run_folder))
        template = path_of(job["template"][2:]) if job["template"].startswith("./") else job["template"]
        fields: dict[str, Any] = {**job, "parameters": parameters, "template": template}
        fields |= {"checks": tuple(job["checks"]), "limits": Limits(**job["limits"])}
        return Job(**fields)

    return list(map(decoded, record["jobs"])), list(map(path_of, record["opened"]))
