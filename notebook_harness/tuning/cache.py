"""Measurements on disk, in SQLite. Each is committed as it is made, so a search that is killed loses none."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Self

from notebook_harness.errors import UsageError
from notebook_harness.files import cache_folder, safe_stem
from notebook_harness.tuning.measurement import Measurement, Verdict

FORMAT_VERSION = 1
_APPLICATION = int.from_bytes(b"nhTU")
_WAIT_SECONDS = 60


def cache_path(choice: bool | str | os.PathLike[str], kernel: str) -> Path | None:
    if isinstance(choice, bool):
        return cache_folder() / "tuning" / f"{safe_stem(kernel)}.sqlite" if choice else None
    return Path(choice).expanduser()


class Cache:
    """With no path, it lasts as long as this object. Several processes can share a file."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        with self._explaining():
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path or ":memory:", timeout=_WAIT_SECONDS, isolation_level=None)
            try:
                self._prepare()
            except BaseException:
                self._database.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    def _prepare(self) -> None:
        run = self._database.execute
        if not run("PRAGMA page_count").fetchone()[0]:
            if self.path and self.path.stat().st_size == 1:  # SQLite takes any one-byte file for an empty database
                raise sqlite3.DatabaseError("file is not a database")
            self._database.executescript(
                f"BEGIN IMMEDIATE; PRAGMA application_id = {_APPLICATION}; PRAGMA user_version = {FORMAT_VERSION};"
                "CREATE TABLE IF NOT EXISTS measurements (key TEXT PRIMARY KEY, record TEXT, digest TEXT); COMMIT"
            )
        if run("PRAGMA application_id").fetchone()[0] != _APPLICATION:
            raise sqlite3.DatabaseError("it is another program's database")
        if (version := run("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
            raise UsageError(f"the tuning cache {self.path} has format {version}: upgrade notebook-harness to read it")
        if (finding := run("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(finding.splitlines()[-1])

    def get(self, key: str) -> Measurement | None:
        with self._explaining():
            query = "SELECT CAST(record AS BLOB), CAST(digest AS BLOB) FROM measurements WHERE key = ?"
            if (row := self._database.execute(query, (key,)).fetchone()) is None:
                return None
            if row[1] != _digest(key, row[0] or b"").encode():
                raise sqlite3.DatabaseError("a measurement doesn't match its checksum")
        fields = json.loads(row[0])
        return Measurement(**{**fields, "status": Verdict(fields["status"])})

    def put(self, key: str, measurement: Measurement) -> None:
        record = json.dumps(asdict(measurement))
        with self._explaining():
            row = (key, record, _digest(key, record.encode()))
            self._database.execute("INSERT OR REPLACE INTO measurements VALUES (?, ?, ?)", row)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            advice = "Give cache= the path of a file that can be written, or False."
            raise UsageError(f"the tuning cache {self.path} can't be used ({error}). {advice}") from None
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            advice = "It was left as it is. Delete it to measure afresh, or give cache= another path."
            raise UsageError(f"{self.path} is damaged, or is no tuning cache ({error}). {advice}") from None


def _digest(key: str, record: bytes) -> str:
    return hashlib.sha256(key.encode() + record).hexdigest()
