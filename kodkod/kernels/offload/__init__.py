"""Weights that live on the CPU, and visit a GPU for a long prefill."""
