"""Runs users' code in child processes, under limits."""
