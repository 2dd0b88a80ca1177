"""Layers, what to validate them on, and what comes of it."""
