"""Self-checks, which hold a backend's kernels to the reference.

On a GPU, `dispatch.py` compares each operation with the reference at load, on real weights, in every variant that
serving will use, apart from the candidates that only their contests check. That also compiles them. A row fails if a
value is off by over 1% of the row's largest. A quantized cache is allowed half a code more. Fused attention and
recurrent layers are judged by their median row, and the latter's worst may be off by 5%.
"""
