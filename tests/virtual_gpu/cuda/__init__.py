"""Gives a CPU build of torch the device type `cuda`, with the rules that CUDA enforces and those that it assumes.

- Mixing devices raises, as does a launch with a host tensor, another card's tensor or too large a grid.
- A graph's capture runs nothing, and a wait or a pageable copy breaks it. A replay repeats the same addresses and
  scalars, and freed memory raises.
- A download lands at the next wait. Changing an upload's source before then raises, as does unordered work of two
  streams on the same memory. `paging.py` has the exception.
- New memory is NaN. Blocks are split, cached and pooled by the rules of torch's allocator, up to the card's size.
- Attention's kernel is chosen by torch's rules, and repeats torch's bug of masking a block's lone query as the first.
- Collectives are work on a stream, which graphs capture. Ranks in different collectives raise.
"""
