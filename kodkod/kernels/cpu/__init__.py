"""Kernels for processors, which numba compiles when they are first used."""
