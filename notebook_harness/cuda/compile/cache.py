"""Compiled code on disk. An entry is complete or absent, so parallel runs can share the folder."""

import contextlib
import hashlib
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from notebook_harness.errors import positive_setting
from notebook_harness.files import cache_folder, write_atomically

_FORMAT = "compiled-1"
#: Triton keeps a folder of files for each kernel. One that was used in so many seconds may be half built, and stays.
_TRITON, _IN_USE_SECONDS = "triton", 600
_DIGEST_BYTES = 32
_KEY, _TRITONS_KEY = re.compile(r"[0-9a-f]{64}"), re.compile(r"[A-Z2-7]{52}")
_SIZE_VARIABLE, _DEFAULT_MIB = "NOTEBOOK_HARNESS_CACHE_MIB", 1024
#: Trimming frees this share of the limit, so that the folder needn't be listed again until that much is written.
_SLACK = 1 / 16
_PROGRESS_SECONDS = 10.0
#: By folder and limit: the bytes that this process may still write before it measures the folder again.
_room: dict[tuple[Path, int], float] = {}


def key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def remember(entry: str, build: Callable[[], bytes], what: str = "a kernel") -> bytes:
    """The entry's content, built if it is missing or damaged. A long build says that it is compiling `what`."""
    if (content := recall(entry)) is None:
        _limit()  # a wrong setting shows before the wait
        with showing_progress(what):
            content = build()
        store(entry, content)
    return content


def recall(entry: str) -> bytes | None:
    path = cache_folder() / _FORMAT / entry
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            with contextlib.suppress(OSError):  # many file systems don't note a read by themselves
                os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
            return stored[_DIGEST_BYTES:]
    return None


def store(entry: str, content: bytes) -> None:
    with contextlib.suppress(OSError):  # a cache that can't be written only costs time
        write_atomically(cache_folder() / _FORMAT / entry, hashlib.sha256(content).digest() + content)
        count_written(len(content) + _DIGEST_BYTES)


def triton_folder() -> Path:
    return cache_folder() / _TRITON


def count_written(size: int) -> None:
    """Keeps the cache to its limit."""
    root, limit = cache_folder(), _limit()
    room = _room.get((root, limit), 0) - size
    _room[root, limit] = room if room >= 0 else _trim(root, limit)


@contextlib.contextmanager
def building_alone(entry: str) -> Iterator[None]:
    """Spares parallel runs a long build that one of them has begun. The lock ends with its process."""
    from filelock import FileLock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(cache_folder() / _FORMAT / "locks" / entry[:3]))
        yield


def _limit() -> int:
    return positive_setting(_SIZE_VARIABLE, _DEFAULT_MIB) * 2**20


def _entries(root: Path) -> Iterator[tuple[float, int, Path]]:
    """When each was last used, and its size. Another process may be trimming too."""
    for file in (root / _FORMAT).glob("*"):
        with contextlib.suppress(OSError):
            if _KEY.fullmatch(file.name):
                yield (status := file.stat()).st_atime, status.st_size, file
    for folder in (root / _TRITON).glob("*"):
        with contextlib.suppress(OSError):
            if _TRITONS_KEY.fullmatch(folder.name):
                yield folder.stat().st_mtime, sum(file.stat().st_size for file in folder.iterdir()), folder


def _trim(root: Path, limit: int) -> float:
    """Removes the entries that have gone unused the longest. Gives the room that is then certain."""
    total = 0
    for used, size, path in sorted(_entries(root), reverse=True):
        if (total := total + size) <= limit * (1 - _SLACK):
            continue
        if path.parent.name == _FORMAT:
            path.unlink(missing_ok=True)
        elif time.time() - used > _IN_USE_SECONDS:
            shutil.rmtree(path, ignore_errors=True)
    return limit * _SLACK


@contextlib.contextmanager
def showing_progress(what: str) -> Iterator[None]:
    finished, start = threading.Event(), time.monotonic()

    def tell() -> None:
        while not finished.wait(_PROGRESS_SECONDS):
            print(f"still compiling {what}, after {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)

    teller = threading.Thread(target=tell, daemon=True)
    teller.start()
    try:
        yield
    finally:
        finished.set()
        teller.join()
