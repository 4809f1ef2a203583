"""Workloads and timing, shared by `maskops bench`, `maskops tune` and the pytest benchmarks."""
