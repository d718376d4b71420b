"""Device functions that several kernels use."""

import triton
import triton.language as tl


@triton.constexpr_function
def log2(size):
    return size.bit_length() - 1


@triton.jit
def hadamard(x, SIZE: tl.constexpr):
    """The orthonormal Walsh-Hadamard transform of each run of SIZE values in float32 x."""
    flat = tl.reshape(x, (x.numel,))
    twice_second = 2.0 * tl.arange(0, 2)[None, :, None]
    for stage in tl.static_range(log2(SIZE)):
        # (a, b) -> (a + b, a + b - 2b). As a reduction, this needs no change of layout: at most a shuffle.
        pairs = tl.reshape(flat, (x.numel >> (stage + 1), 2, 1 << stage))
        flat = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - twice_second * pairs, (x.numel,))
    return tl.reshape(flat, x.shape) * SIZE**-0.5


@triton.jit
def ordered_sum(x, AXIS: tl.constexpr):
    """`tl.sum` of a matrix with `keep_dims`, in pairs, so that the order does not depend on how threads hold it."""
    for _ in tl.static_range(log2(x.shape[AXIS])):
        if AXIS == 0:
            x = tl.sum(tl.reshape(x, (x.shape[0] // 2, 2, x.shape[1])), 1)
        else:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return x


@triton.jit
def to_half(x):
    """Narrows without overflowing to infinity. NaN stays NaN, so that a fault is noticed at the logits."""
    return tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x)).to(tl.float16)


@triton.jit
def where_each(wanted, first, second):
    """`tl.where` for flat tuples."""
    chosen = ()
    for index in tl.static_range(len(first)):
        chosen += (tl.where(wanted, first[index], second[index]),)
    return chosen


@triton.jit
def own_matrix(matrices, column):
    """The matrix that holds `column`. Each is a flat tuple that starts with its first column."""
    matrix = matrices[0]
    for index in tl.static_range(1, len(matrices)):
        matrix = where_each(matrices[index][0] <= column, matrices[index], matrix)
    return matrix


@triton.jit
def is_last(counter, arrivals):
    """Draws a ticket. The last of `arrivals` programs sees what the others stored, and must reset the counter."""
    tl.debug_barrier()  # every warp's results are stored before one thread releases them
    return tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == arrivals - 1
