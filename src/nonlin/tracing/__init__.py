"""PyTorch's and NumPy's own spellings, and PyTorch's rules for gradients, on traced values."""
