"""Sparse attention in Triton: the index, and attention to the blocks that it chooses."""
