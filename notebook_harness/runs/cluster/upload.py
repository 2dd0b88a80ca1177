"""The user's files, packed for workers that share no disk with the caller."""

import io
import os
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from notebook_harness.errors import UsageError
from notebook_harness.runs.reports.execution import Job

_SOURCES = {".py", ".cu", ".cuh", ".h", ".hpp", ".inl"}
_LIMIT = 2**30
_TEMPLATE = ".template.ipynb"


def pack(jobs: Sequence[Job], opened: Sequence[str], patterns: Sequence[str]) -> bytes:
    """The source files under the jobs' folder, the files there that were `opened` or match, and the template."""
    own = next((Path(job.template) for job in jobs if Path(job.template).is_absolute()), None)
    files = {_TEMPLATE: own} if own else {}
    if root := next((Path(job.parameters["folder"]) for job in jobs if job.parameters.get("folder")), None):
        read = {path for path in map(Path, opened) if path.is_relative_to(root) and _is_plain(path, root)}
        chosen = {*_sources(root), *read, *(path for job in jobs for path in _named(job, root))}
        for pattern in patterns:
            inside = not Path(pattern).is_absolute() and ".." not in Path(pattern).parts
            if not (matched := [path for path in root.glob(pattern) if path.is_file()] if pattern and inside else []):
                raise UsageError(f"--send {pattern!r} matches no file under {root}")
            chosen.update(matched)
        files |= {path.relative_to(root).as_posix(): path for path in chosen}
    if (size := sum(path.stat().st_size for path in files.values())) > _LIMIT:
        largest = max(files.values(), key=lambda path: path.stat().st_size)
        raise UsageError(f"the files to send take {size / 2**30:.1f} GiB, and the limit is 1. The largest: {largest}")
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", strict_timestamps=False) as archive:
        for name, path in files.items():
            archive.write(path, name)
    return packed.getvalue()


def unpack(packed: bytes, job: Job, folder: Path) -> Job:
    """The job, as it runs from `folder`."""
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        archive.extractall(folder)
    parameters = dict(job.parameters)
    if root := parameters.get("folder"):
        parts = (
            f"{folder}{part.removeprefix(root)}" if part.startswith(f"{root}{os.sep}") else part
            for part in job.target.partition(":")
        )
        parameters |= {"folder": str(folder), "target": "".join(parts)}
    template = str(folder / _TEMPLATE) if Path(job.template).is_absolute() else job.template
    return replace(job, parameters=parameters, template=template)


def _named(job: Job, root: Path) -> Iterator[Path]:
    """The target's file, and an ONNX model's inputs."""
    for part in job.target.split(":", 1):
        path = Path(os.path.normpath(root / part))
        if path.suffix in (".py", ".onnx", ".npz") and path.is_file():
            if not path.is_relative_to(root):
                raise UsageError(f"{path} can't be sent to the cluster: run from a folder that holds it, not {root}")
            yield path


def _is_plain(path: Path, root: Path) -> bool:
    """Hidden files, which hold secrets, and installed packages are sent only when asked for."""
    parts = path.relative_to(root).parts
    return path.is_file() and not any(
        part.startswith(".") or part in ("__pycache__", "site-packages") for part in parts
    )


def _sources(root: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(root):
        if {"pyvenv.cfg", "conda-meta"} & {*names, *inner} and Path(folder) != root:
            inner.clear()
            continue
        inner[:] = [name for name in inner if not name.startswith(".") and name != "node_modules"]
        paths = (Path(folder, name) for name in names)
        yield from (path for path in paths if path.suffix in _SOURCES and _is_plain(path, root))
