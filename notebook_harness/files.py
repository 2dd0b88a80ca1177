"""Where the project's own files are, and how files get written."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_LONGEST_STEM = 100
#: Matches the drafts of `write_atomically`, one of which a kill may leave behind.
DRAFTS = f".{'[0-9a-f]' * 32}.tmp"


def shipped(folder: str) -> Path:
    """`kernels` or `templates`: inside the package in a wheel, beside it in a checkout."""
    inside = _PACKAGE / folder
    return inside if inside.is_dir() else _PACKAGE.parent / folder


def cache_folder() -> Path:
    if chosen := os.environ.get("NOTEBOOK_HARNESS_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "notebook-harness"


def write_atomically(path: Path, content: str | bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with writing(path):
            draft.write_bytes(as_bytes(content))
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def as_bytes(content: str | bytes) -> bytes:
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """An error in the middle of a write, as on a full disk, names no file by itself."""
    try:
        yield
    except OSError as error:
        if error.errno is None or (error.filename and not Path(error.filename).match(DRAFTS)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


def safe_stem(name: str, taken: set[str] | None = None) -> str:
    """A file name for `name` that stays inside its folder, and differs from those in `taken`."""
    base = re.sub(r"[^\w.-]+", "_", name).strip("._-").encode()[:_LONGEST_STEM].decode(errors="ignore")
    base = stem = base or "unnamed"
    if taken is not None:
        copies = 1
        while stem.casefold() in taken:
            copies += 1
            stem = f"{base}-{copies}"
        taken.add(stem.casefold())
    return stem
