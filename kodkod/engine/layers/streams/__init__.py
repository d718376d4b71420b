"""Qwen4's layers: several residual streams, embeddings of n-grams, and sparse attention."""
