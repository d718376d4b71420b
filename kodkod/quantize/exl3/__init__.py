"""Quantizing to EXL3."""
