"""The virtual GPU: pretend NVIDIA cards that run the compiled kernels and the CUDA code on a CPU."""
