"""Epilogues and routing, which the tuned and the portable kernels share."""
