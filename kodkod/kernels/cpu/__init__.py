"""Kernels for processors, which numba compiles when they are first used.

- Kernels (`jit/`) are Python functions that write LLVM vector code inside a numba intrinsic, since numba does not find
  byte dot products in a plain loop.
- Packed weights are laid out for the vector lanes (`matmul/packing.py`, `matmul/trellis_kernels.py`).
- Attention reads the cache as it is stored (`attention/softmax.py`).
- Threads take small tasks from the stages of a *program* (`jit/program.py`).
- Replay (`jit/recording.py`) runs a recorded decode step as one program, without Python. Adapters and ranks put torch
  operations between programs, and such a step stays eager if it would keep over 4 MB alive.

A kernel gets bare addresses and checks nothing, so a stage's builder must keep its tensors alive. Take temporaries from
`recording.temporary`, or a replay would write to freed memory.
"""
