"""One nightly run. Each step leaves the folder in a state that `--resume` can finish from."""

import contextlib
import os
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from notebook_harness.core.summary import Summary
from notebook_harness.errors import UsageError
from notebook_harness.runs.nightly import summary
from notebook_harness.runs.nightly.archive import PLAN, WINDOW, Archive, read_record, write_record
from notebook_harness.runs.nightly.changes import Change, find_changes
from notebook_harness.runs.nightly.digest import LayerDigest, RunDigest
from notebook_harness.runs.process.limits import Limits
from notebook_harness.runs.replay import remembered
from notebook_harness.runs.reports.execution import Job
from notebook_harness.runs.reports.folder import save
from notebook_harness.runs.reports.planning import Plan
from notebook_harness.runs.reports.workers import Runner


@dataclass(frozen=True)
class Night:
    archive: Archive
    run: str
    started: str
    seed: int
    jobs: list[Job]
    #: The files that the targets read while they were imported.
    opened: list[str]

    @classmethod
    def start(cls, archive: Archive, plan: Plan, seed: int) -> Self:
        now = datetime.now(UTC)
        jobs = [replace(job, parameters={**job.parameters, "replay": _replays(archive, job)}) for job in plan.jobs]
        record: dict[str, Any] = {"started": now.isoformat(timespec="seconds"), "seed": seed, "opened": plan.opened}
        night = cls(archive, archive.next_run(now), jobs=jobs, **record)
        write_record(night.folder / PLAN, {**record, "jobs": [asdict(job) for job in jobs]})
        return night

    @classmethod
    def latest(cls, archive: Archive) -> Self:
        if not (runs := archive.started()):
            raise UsageError(f"{archive.folder} holds no run to resume. Leave out --resume to start one.")

        def decode(record: dict[str, Any]) -> Any:
            jobs = [Job(**{**j, "checks": tuple(j["checks"]), "limits": Limits(**j["limits"])}) for j in record["jobs"]]
            return cls(archive, runs[-1], **{**record, "jobs": jobs})

        return read_record(archive.run_folder(runs[-1]) / PLAN, decode)

    @property
    def folder(self) -> Path:
        return self.archive.run_folder(self.run)

    @property
    def is_finished(self) -> bool:
        return self.run in self.archive.finished()

    def unfinished_jobs(self) -> list[Job]:
        return [] if self.is_finished else [job for job in self.jobs if not self._receipt(job).exists()]

    def work(self, runner: Runner, finished: Callable[[Summary], None]) -> None:
        if not (jobs := self.unfinished_jobs()):
            return
        with contextlib.closing(runner(jobs)) as outcomes:
            for job, outcome in outcomes:
                save(job, outcome, self.folder / "layers")
                self.archive.store_replays(_key(job), remembered(self.archive.replays(_key(job)), outcome.summary))
                write_record(self._receipt(job), asdict(LayerDigest.of(outcome.summary, job.stem, outcome.processor)))
                finished(outcome.summary)

    def conclude(self) -> tuple[list[RunDigest], list[Change]]:
        """Adds the run to the history, and makes it the one that the top of the folder shows."""
        history = self.archive.history()
        if unfinished := not self.is_finished:
            layers = {_key(job): read_record(self._receipt(job), LayerDigest.from_json) for job in self.jobs}
            history = [*history, RunDigest(self.run, self.started, self.seed, layers)][-WINDOW:]
        changes = find_changes(history)
        if unfinished:
            summary.publish(self.archive, history, changes, self.folder)
            self.archive.finish(history[-1])
        summary.publish(self.archive, history, changes, self.archive.folder)
        shutil.rmtree(self.folder / ".done", ignore_errors=True)
        for draft in self.folder.rglob(".*.tmp"):  # left by a kill in the middle of a write
            draft.unlink()
        return history, changes

    def _receipt(self, job: Job) -> Path:
        return self.folder / ".done" / f"{job.stem}.json"


def _key(job: Job) -> str:
    """The same for a file however its path was typed."""
    home, colon, name = job.target.partition(":")
    folder = job.parameters.get("folder")
    if folder and Path(home).suffix in (".py", ".onnx"):
        home = Path(os.path.relpath(Path(folder) / home, folder)).as_posix()
    return f"{home}{colon}{name}"


def _replays(archive: Archive, job: Job) -> list[list[Any]]:
    return [list(replay) for replay in archive.replays(_key(job))]
