"""What a launch can do wrong."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Fault:
    kind: str
    headline: str
    #: Usually `file:line`, what a thread did there, and that line's text.
    details: tuple[str, ...] = ()
    #: The `file:line` places involved, which tell one fault from another.
    places: tuple[str, ...] = ()
    #: The user's files that those places are in: name, text and line.
    sources: tuple[tuple[str, str, int], ...] = field(default=(), repr=False, compare=False)
    #: Right kernels do this too, so it raises nothing.
    is_warning: bool = False
    #: It took a value that CUDA leaves undefined, and an array came to depend on that value.
    reaches_output: bool = False

    def __str__(self) -> str:
        return "\n  ".join((self.headline, *self.details))


class KernelWarning(UserWarning):
    """A launch did something doubtful that right kernels do too."""


class KernelError(RuntimeError):
    """A memory or synchronisation fault in a launch. The message holds `file:line`."""

    def __init__(self, faults: Sequence[Fault]) -> None:
        super().__init__(tuple(faults))
        self.faults = tuple(faults)

    def __str__(self) -> str:
        return "\n".join(map(str, self.faults))
