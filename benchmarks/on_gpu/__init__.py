"""Runs the doctor, the GPU tests and the benchmarks in under 8 minutes, offline, from a checkout.

python -m benchmarks.on_gpu [OUT_DIR]

Without a GPU it rehearses every stage with tiny shapes.
"""
