"""The audit, the benchmark, and the command line that runs them."""
