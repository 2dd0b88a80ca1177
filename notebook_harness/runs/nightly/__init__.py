"""Nightly runs: their folders, their history, and what changed."""
