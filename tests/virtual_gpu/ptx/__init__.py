"""Runs the PTX that Triton compiles on the CPU, checks every access and finds races."""
