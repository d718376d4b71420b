"""Lets the card choose among several ways to run an operation.

A candidate that fails its check is out. The others are timed in 3 to 15 alternating turns: in a graph after an L2
flush, or by the wall clock where the host's time counts. A winner's median must beat the standard's by 2%, and by both
interquartile ranges.

- Products. FP16 sums are flushed to FP32 every 64 products, and rows are first scaled by powers of two, so that none
  can overflow. int8 has a scale for each 128 rotated inputs. Neither fuses an epilogue. int8 is offered above
  `direct_rows`.
- Overlap. One contest on `dependent-launch` or `prefetch` decides for a whole device. Experts use neither.
- Prefill graphs take only the token counts and contexts where they win on all ranks. They always use `packed-prefill`,
  and need spare memory. Offloaded and draft models read prompts eagerly.
- Sampling draws the same tokens either way, ties aside. With DRY, a penalty range or over 1,024 biases, torch adjusts
  the logits first. Any other sampler sends the whole batch to torch.
- Experts are timed against the CPU at 16, 32, 64 and 128 rows each, and visit from the first size that wins. For 8
  experts of 128, that is at least 256 tokens. Captured steps stay on the CPU.
"""
