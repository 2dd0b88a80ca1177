"""The instruction set, one file per family. Importing a family adds its rows to the table."""

from contextlib import nullcontext

from notebook_harness.cuda.emulator import ptx
from notebook_harness.cuda.emulator.emitter import Emitter
from notebook_harness.cuda.emulator.instructions import (  # noqa: F401
    bits,
    comparison,
    control,
    conversion,
    floating,
    half,
    integer,
    memory,
    synchronisation,
    warp,
)
from notebook_harness.cuda.emulator.instructions.table import find


def lower_body(emit: Emitter) -> None:
    for statement in emit.function.body or ():
        emit.begin(statement)
        if isinstance(statement, ptx.Name):
            continue
        try:
            with emit.when(emit.read(statement.guard, "pred")) if statement.guard else nullcontext():
                find(statement).lower(emit, statement)
        except (LookupError, ValueError, TypeError) as error:
            raise ptx.UnsupportedError("these operands") from error
    emit.leave()
