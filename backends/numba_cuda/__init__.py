"""The `numba-cuda` backend."""
