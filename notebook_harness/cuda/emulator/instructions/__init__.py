"""The instruction set, one file per family. Importing a family adds its rows to the table."""

from notebook_harness.cuda.compile import ptx
from notebook_harness.cuda.emulator.emitter import Emitter
from notebook_harness.cuda.emulator.instructions import (  # noqa: F401
    approximate,
    bits,
    comparison,
    control,
    conversion,
    copies,
    floating,
    half,
    integer,
    matrix,
    memory,
    synchronisation,
    warp,
)
from notebook_harness.cuda.emulator.instructions.table import find


def lower_body(emit: Emitter) -> list[tuple[ptx.Instruction, str]]:
    """Gives each instruction that can't be lowered, with what is wrong if that is not the instruction as a whole."""
    lacking = []
    for statement in emit.function.body or ():
        emit.begin(statement)
        if isinstance(statement, ptx.Name):
            continue
        try:
            emit.execute(find(statement).lower, statement)
        except ptx.UnsupportedError as error:
            lacking.append((statement, str(error)))
        except (LookupError, ValueError, TypeError):
            lacking.append((statement, "these operands"))
    emit.leave()
    return lacking
