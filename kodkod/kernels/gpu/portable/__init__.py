"""The portable backend: plain Triton, with no inline PTX. The tuned backend shares its small kernels."""
