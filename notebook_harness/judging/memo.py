"""A base for what computes large arrays on demand, keeps them, and can let them go."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self, TypeVar

_T = TypeVar("_T")


class Memo:
    @cached_property
    def _kept(self) -> dict[Callable[..., Any], Any]:
        return {}

    def once(self, derive: Callable[[Self], _T]) -> _T:
        """`derive(self)`, computed the first time only."""
        if derive not in self._kept:
            self._kept[derive] = derive(self)
        return self._kept[derive]

    def forget(self) -> None:
        """Frees all that can be computed again."""
        for kept in self._kept.values():
            if isinstance(kept, Memo):
                kept.forget()
        for name in [name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)]:
            del vars(self)[name]
