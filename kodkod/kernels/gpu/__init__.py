"""The Triton backends: a launcher for each operation, over the tuned and the portable kernels."""
