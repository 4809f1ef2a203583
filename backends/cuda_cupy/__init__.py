"""The `cuda-cupy` backend."""
