"""Compiled code on disk. An entry is complete or absent, so parallel runs can share the folder."""

import contextlib
import hashlib
from collections.abc import Callable

from notebook_harness.files import cache_folder, write_atomically

_FORMAT = "compiled-1"
_DIGEST_BYTES = 32


def key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def remember(entry: str, build: Callable[[], bytes]) -> bytes:
    """The entry's content, built if it is missing or damaged."""
    path = cache_folder() / _FORMAT / entry
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    content = build()
    with contextlib.suppress(OSError):  # a cache that can't be written only costs time
        write_atomically(path, hashlib.sha256(content).digest() + content)
    return content
