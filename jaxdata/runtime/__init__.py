"""What a process shares: memory, threads, compiled kernels and JAX itself."""
