"""Gives a CPU build of torch the device type `cuda`, with the rules that CUDA enforces and those that it assumes."""
