"""The virtual GPU: pretend NVIDIA cards that run the compiled kernels and the CUDA code on a CPU.

`ptx/` executes the PTX that Triton compiles for the card. It finds accesses outside a tensor, reads of unwritten
memory, missed barriers and races. Races are found from the order that the PTX guarantees, so they need not happen to be
seen.

`cuda/` gives torch the cards, with CUDA's rules for devices, graphs, streams, memory and collectives. The two folders'
docstrings list each fault and rule.

`self_tests/` holds stock kernels that must give torch's values, and planted faults that must be found. A slow test also
takes every kernel through Triton's real launcher to a fake driver. The PTX emulation, which the doctor compares a card
with, is tested against CUTLASS's layout tables.
"""
