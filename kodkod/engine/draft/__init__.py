"""Speculative decoding: guessing tokens ahead, for the model to verify in one step."""
