"""The `cpu-numba` backend: masking, and the fused CPU sampler."""
