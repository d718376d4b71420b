"""The reference backend: PyTorch alone. It defines what every kernel must compute, and serves on a CPU."""
