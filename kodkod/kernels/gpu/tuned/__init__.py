"""The tuned backend: data repacked into the order of tensor-core fragments, and one-line PTX primitives.

Every tensor in these kernels has one element for each thread, so a tensor is a register and a tuple is a vector of
them. Triton is left a single layout to choose, in which element i is thread i, and the warp-wide instructions rely on
that. A lane is written (g, t), with g = lane // 4 and t = lane % 4.

A product's program takes 64 columns and one of up to 8 splits of the depth. Tuned weights are stored in the order of
the tensor core's A operand, and arrive in 128-bit loads. Turing gets the tensor cores too, which `tl.dot` does not use
there. The layouts are drawn in `fragments.py`, `grouped.py`, `blocks.py` and `trellis.py`. For EXL3's `mul1` at up to 8
rows, activations are rounded to 15-bit integers for the integer tensor core.

Block-quantized weights decode to FP16. Global scales, and the range of BF16 and E8M0 scales, are applied to the FP32
sums. Prefill tiles and the portable backend hold the true weights in FP16 instead.
"""
