"""The `triton` backend: masking, and the fused GPU sampler."""
