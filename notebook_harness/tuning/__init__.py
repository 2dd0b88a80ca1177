"""Accuracy-aware tuning: the fastest configuration of a kernel that is still right."""
