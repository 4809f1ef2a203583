"""The `torch-compile` backend."""
