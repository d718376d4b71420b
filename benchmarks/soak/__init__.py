"""Loads a server of its own with mixed requests and faults, and judges every reply. docs/soak.md has the method.

python -m benchmarks.soak [--model FOLDER] [--requests N] [--clients N] [--kills N] [--swaps N] [--seed N]
"""
