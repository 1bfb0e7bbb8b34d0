"""Apple GPUs: the Metal Shading Language, which PyTorch or MLX compiles and launches."""
