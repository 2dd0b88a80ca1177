"""The folder that nightly runs write into. docs/nightly.md describes its layout."""

import hashlib
import json
import re
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from notebook_harness.errors import UsageError, unknown
from notebook_harness.files import safe_stem, write_atomically
from notebook_harness.runs.nightly.digest import RunDigest
from notebook_harness.runs.replay import Replay

T = TypeVar("T")
FORMAT_VERSION = 1
#: How many runs a summary reads, so that its cost doesn't grow with the history.
WINDOW = 90
PLAN = "plan.json"
_RUN = re.compile(r"(\d+)_\d{4}-\d\d-\d\d")


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"version": FORMAT_VERSION, **record}, allow_nan=False, separators=(",", ":")))


def read_record(path: Path, decode: Callable[[dict[str, Any]], T]) -> T:
    try:
        record = json.loads(path.read_text(encoding="utf-8-sig"))
        if record.pop("version") <= FORMAT_VERSION:
            return decode(record)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged ({error!r}). Restore or remove it.") from None
    raise UsageError(f"{path} was written by a later notebook-harness: upgrade to read it")


def _in_order(names: set[str]) -> list[str]:
    """By number, which a change of the clock can't disturb."""
    return sorted(filter(_RUN.fullmatch, names), key=lambda name: int(name.partition("_")[0]))


@dataclass(frozen=True)
class Archive:
    folder: Path

    def run_folder(self, run: str) -> Path:
        return self.folder / "runs" / run

    def started(self) -> list[str]:
        """The runs that have a folder, the oldest first."""
        return _in_order({plan.parent.name for plan in self.folder.glob(f"runs/*/{PLAN}")})

    def finished(self) -> list[str]:
        """Pruned ones too."""
        return _in_order({path.stem for path in self.folder.glob("history/*.json")})

    def next_run(self, now: datetime) -> str:
        last = _in_order({*self.started(), *self.finished()})[-1:]
        return f"{int(last[0].partition('_')[0]) + 1 if last else 1:04}_{now:%Y-%m-%d}"

    def history(self, until: str | None = None) -> list[RunDigest]:
        """The last finished runs, the oldest first."""
        runs = self.finished()
        if until is not None and until not in runs:
            raise unknown("run", until, runs[-WINDOW:])
        runs = runs[: runs.index(until) + 1] if until else runs
        return [read_record(self._digest(run), RunDigest.from_json) for run in runs[-WINDOW:]]

    def finish(self, digest: RunDigest) -> None:
        write_record(self._digest(digest.run), asdict(digest))

    def replays(self, target: str) -> list[Replay]:
        path = self._replay_file(target)
        return read_record(path, lambda record: [Replay(*case) for case in record["cases"]]) if path.exists() else []

    def store_replays(self, target: str, replays: list[Replay]) -> None:
        if replays:
            write_record(self._replay_file(target), {"target": target, "cases": replays})

    def prune(self, keep: int) -> None:
        """Removes the reports of all but the newest runs. Their digests and failing cases stay."""
        for run in self.started()[:-keep]:
            self.run_folder(run).rename(self.run_folder(f".pruned-{run}"))  # so that no run is ever half there
        for pruned in self.folder.glob("runs/.pruned-*"):
            shutil.rmtree(pruned)

    def _digest(self, run: str) -> Path:
        return self.folder / "history" / f"{run}.json"

    def _replay_file(self, target: str) -> Path:
        unique = hashlib.sha256(target.encode(errors="backslashreplace")).hexdigest()[:12]
        return self.folder / "replay" / f"{safe_stem(target)}-{unique}.json"
