"""The CPU back end: LLVM vector loops, and one native runtime that feeds them any layout."""
