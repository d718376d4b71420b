"""The vector compiler for the CPU's kernels, and the threads that run them."""
