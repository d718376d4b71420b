"""Epilogues and routing, which the tuned and the portable kernels share.

A fused epilogue runs inside the product (`tuned/split_k.py`), and the next product finishes its norm (`epilogue.py`).
Values are kept near 2^-10, which leaves FP16 room for a first token's massive activations. A segment's first norm,
prefills and the portable backend use a separate launch with an exact norm. An adapted projection is not fused.
"""
