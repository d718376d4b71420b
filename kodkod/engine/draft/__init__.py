"""Speculative decoding: guessing tokens ahead, for the model to verify in one step.

Acceptance is learnt by the length of the match, or of the run of right guesses. A step's cost is the median of its last
7, against three plain steps. A draft model reads a prompt only when that is likely to pay.
"""
