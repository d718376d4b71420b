"""The Triton backends: a launcher for each operation, over the tuned and the portable kernels.

Pitfalls in writing a kernel:

- Inline PTX needs one element a thread, or it mixes up lanes.
- The assembler sinks a plain load to its first use; see `load4_early`.
- A dependent launch may touch no memory before `start_program`, and must not read its inputs through `load4`.
- Triton recompiles when an integer becomes 1 or a multiple of 16, or a pointer loses alignment. List such arguments in
  `do_not_specialize`, which does not reach into tuples.
- Triton 3.6 cannot pass None or a constant in a nested tuple, or use a named tuple's defaults, and miscompiles
  `tl.cumsum` of shape [16, 1].
- Mask a spare row's stores, since the compiler may round repeated rows differently.
- Chained `tl.dot`s are shared among warps as the last one is. On Hopper, Triton 3.9 fails on an operand straight from a
  reshape.
- No barrier may follow a branch by warp, such as that of `tuned/decode.py`.
- Spills vary with the card and the Triton release. Register limits are set for 3.9.
"""
