"""Loads its own server with mixed requests and faults, and judges each reply. See docs/internals/testing.md.

python -m benchmarks.soak [--model FOLDER] [--requests N] [--clients N] [--kills N] [--swaps N] [--seed N]
"""
