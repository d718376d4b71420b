"""Self-checks, which hold a backend's kernels to the reference."""
