"""Process-wide state, the CUDA driver, and other libraries' private names."""
