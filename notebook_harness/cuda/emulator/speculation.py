"""Running a launch again, to tell the source's reads from the compiler's.

A read at a fixed address can't fail on a GPU, so the optimiser turns `ready ? total : 0` into a read
in every thread and a selection. That read can race, or find nothing written, in a kernel that is right.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from notebook_harness.cuda import variables
from notebook_harness.cuda.launch import Launch


class Snapshot:
    """What a launch is about to overwrite."""

    def __init__(self, launch: Launch, written: set[int]) -> None:
        self._launch = launch
        self._buffers = {i: launch.arguments.buffers[i].bytes().copy() for i in written}
        self._variables = variables.of(launch.kernel).saved()

    @contextmanager
    def replayed(self) -> Iterator[Launch]:
        """The launch as it began, unoptimised, and on copies."""
        launch = self._launch
        buffers = enumerate(launch.arguments.buffers)
        copies = [self._buffers[i] if i in self._buffers else buffer.bytes().copy() for i, buffer in buffers]
        with variables.of(launch.kernel).restored():
            variables.of(launch.kernel).load(self._variables)
            yield replace(launch, kernel=launch.kernel.unoptimised, arguments=launch.arguments.moved_to(copies))
