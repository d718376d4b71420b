"""Whether and how a model fits its devices, from headers alone. `kodkod plan` and loading both ask here.

Scratch is the most that one layer or the head needs, with the RoPE tables and the allocator's gaps. Graphs take the
largest decode step's temporaries, 8 KB a launch, and for sampling 8 bytes for each sequence and token id.
"""
