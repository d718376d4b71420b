"""Measurements, run from a checkout with `python -m benchmarks.NAME`."""
