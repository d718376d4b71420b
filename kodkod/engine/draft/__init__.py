"""Speculative decoding: guessing tokens ahead, for the model to verify in one step.

Acceptance is learnt by the length of the match, or of the run of right guesses. A step's cost is the median of its last
7, against three plain steps. A draft model reads a prompt only when that is likely to pay.

A sequence's rows share one pass over the cache. All are sampled at once, each as if the guesses before it were right,
so the host waits once a step under any sampler or grammar (`verify.py`).

`drafter.py` sorts all guesses by their chance of being reached and accepted, and takes the number that gives most
tokens a second. An MTP head guesses on the device before that wait. A draft model has its own scheduler, runner and
graphs, and adds a wait for each guess.
"""
