"""Prints the table in docs/instructions.md."""

from notebook_harness.cuda.emulator.instructions.table import as_markdown

print(as_markdown())
