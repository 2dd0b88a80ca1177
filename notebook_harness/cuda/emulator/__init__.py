"""Runs PTX on the CPU: parse, lower to LLVM, compile, and check each memory access."""
