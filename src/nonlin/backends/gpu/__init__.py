"""What CUDA and Metal share: one C-family printer, and the plan of a launch."""
