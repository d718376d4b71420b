"""The tuned backend: data repacked into the order of tensor-core fragments, and one-line PTX primitives.

Every tensor in these kernels has one element for each thread, so a tensor is a register and a tuple is a vector of
them. Triton is left a single layout to choose, in which element i is thread i, and the warp-wide instructions rely on
that. A lane is written (g, t), with g = lane // 4 and t = lane % 4.
"""
