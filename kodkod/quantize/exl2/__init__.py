"""Quantizing to EXL2."""
