"""The portable tier: plain Triton, with no inline PTX. The tuned tier shares its small kernels."""
