"""A setting that follows work from one thread to another, as a `ContextVar` alone does not."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass(eq=False)
class _Scope(Generic[T]):
    value: T
    advertised: bool
    thread: threading.Thread
    is_open: bool = True


class Scopes(Generic[T]):
    """A thread that is started within a scope, or a task that is submitted there, follows the thread that opened it.

    For that, `Thread.start` and `ThreadPoolExecutor.submit` are wrapped, but only while a scope is open.
    """

    def __init__(self) -> None:
        self._own: ContextVar[_Scope[T] | None] = ContextVar("scope", default=None)
        self._local = threading.local()
        #: The open scopes of each thread, the outermost first.
        self._stacks: dict[threading.Thread, list[_Scope[T]]] = {}
        self._lock, self._wrappers = threading.RLock(), ExitStack()

    def current(self) -> T | None:
        scope = self._current()
        return scope.value if scope else None

    def advertised(self) -> list[T]:
        """The innermost value of each thread that is within an advertised scope."""
        with self._lock:
            return [stack[-1].value for stack in self._stacks.values() if any(scope.advertised for scope in stack)]

    @contextmanager
    def opened(self, value: T, advertised: bool) -> Iterator[T]:
        scope = _Scope(value, advertised, threading.current_thread())
        with self._lock:
            if not self._stacks:
                self._wrap()
            self._stacks.setdefault(scope.thread, []).append(scope)
        token = self._own.set(scope)
        try:
            yield value
        finally:
            with self._lock:
                scope.is_open = False
                self._stacks[scope.thread].remove(scope)
                if not self._stacks[scope.thread]:
                    del self._stacks[scope.thread]
                if not self._stacks:
                    self._wrappers.close()
            self._own.reset(token)

    @contextmanager
    def pinned(self, value: T) -> Iterator[None]:
        """For this thread alone."""
        token = self._own.set(_Scope(value, False, threading.current_thread(), is_open=False))
        try:
            yield
        finally:
            self._own.reset(token)

    def _current(self) -> _Scope[T] | None:
        if own := self._own.get():
            return own
        # A task knows who submitted it, whoever happened to start its pool's thread.
        lent = getattr(self._local, "lent", getattr(threading.current_thread(), "_notebook_harness_scope", None))
        if lent is None:
            return None
        with self._lock:
            return self._stacks[lent.thread][-1] if lent.is_open else None

    def _wrap(self) -> None:
        start, submit = threading.Thread.start, ThreadPoolExecutor.submit

        def starting(thread: threading.Thread) -> None:
            vars(thread)["_notebook_harness_scope"] = self._current()
            start(thread)

        def submitting(pool: ThreadPoolExecutor, task: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
            lent = self._current()

            def run() -> Any:
                self._local.lent = lent
                try:
                    return task(*arguments, **options)
                finally:
                    self._local.lent = None

            return submit(pool, run)

        self._replace(threading.Thread, "start", starting)
        self._replace(ThreadPoolExecutor, "submit", submitting)

    def _replace(self, owner: type, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        def restore() -> None:
            if getattr(owner, name) is wrapper:  # or another library has wrapped ours since
                setattr(owner, name, original)

        setattr(owner, name, wrapper)
        self._wrappers.callback(restore)
