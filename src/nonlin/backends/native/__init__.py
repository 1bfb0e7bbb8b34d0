"""Machine code for this process: LLVM, and a small language for writing runtime functions."""
