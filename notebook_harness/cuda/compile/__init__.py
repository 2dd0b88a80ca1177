"""CUDA C++ to PTX, and the cache of what was compiled."""
