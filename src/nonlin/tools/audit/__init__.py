"""Error against references that share no code with the kernels."""
