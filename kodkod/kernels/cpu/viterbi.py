"""The trellis search on a processor. `kernels.viterbi` describes the method.

Only costs are kept, and the way back works out again which states gave each. That leaves a subtraction, a multiply-add
and a minimum for every candidate, in whatever vectors the processor has. Low rates have so many overlaps that their
history would outgrow the processor's cache, so they keep one step's costs for each *stride* of steps.
"""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import torch
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from kodkod.system.units import ceil_div

_LANES = 32
_NEVER = 1e30  # the cost of an overlap that a path may not start on


class CpuSearch:
    def __init__(self, values: Tensor, bits: tuple[int, int]) -> None:
        values = values.float().cpu()
        self._values, self._bits, self._threads = values.numpy(), bits, torch.get_num_threads()
        self._stride = 4 if sum(bits) < 4 else 2 if sum(bits) < 8 else 1
        # For even and odd steps, in the order of reading: [run of overlaps, the bits that leave, lane].
        tables = [values.view(1 << leaving, -1, _LANES).transpose(0, 1).flatten() for leaving in bits[::-1]]
        self._tables = torch.stack(tables).numpy()  # torch aligns its memory for the widest vectors
        self._histories: SimpleQueue[np.ndarray] = SimpleQueue()
        for _ in range(self._threads):  # the last two rows hold the steps that are not kept
            self._histories.put(torch.empty(256 // self._stride + 3, 1 << (16 - bits[0])).numpy())

    def __call__(self, tiles: Tensor) -> Tensor:
        targets = np.ascontiguousarray(tiles.cpu().numpy())
        states = np.empty(targets.shape, np.int32)

        def search(part: slice) -> None:
            history = self._histories.get()
            try:
                _search(targets[part], states[part], history, self._tables, self._values, self._bits, self._stride)
            finally:
                self._histories.put(history)

        size = min(ceil_div(len(targets), self._threads), 64)  # short enough for Ctrl-C
        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(search, [slice(first, first + size) for first in range(0, len(targets), size)]))
        return torch.from_numpy(states).to(tiles.device)


@intrinsic(prefer_literal=True)
def _relax(typing, costs, before, table, target, entering, leaving, spread):
    """One step. 2^spread neighbouring lanes come from the same overlap: it is min(entering, 5), as a literal."""
    if not isinstance(spread, types.IntegerLiteral):
        return None

    def generate(context, builder, signature, arguments):
        arrays = zip(signature.args[:3], arguments[:3], strict=True)
        out, old, values = (context.make_array(kind)(context, builder, array).data for kind, array in arrays)
        x, bits_in, bits_out = arguments[3:6]
        vector, whole = ir.VectorType(ir.FloatType(), _LANES), bits_in.type
        narrow = ir.VectorType(ir.FloatType(), _LANES >> spread.literal_value)

        def at(base, index, kind):
            return builder.bitcast(builder.gep(base, [index]), kind.as_pointer())

        def widen(source, shift):
            lanes = ir.VectorType(ir.IntType(32), _LANES)([lane >> shift for lane in range(_LANES)])
            return builder.shuffle_vector(source, source, lanes)

        targets = widen(builder.insert_element(vector(None), x, whole(0)), 5)
        overlaps, choices = builder.lshr(whole(1 << 16), bits_out), builder.shl(whole(1), bits_out)
        pitch, least = builder.lshr(overlaps, bits_in), cgutils.alloca_once(builder, vector)
        with cgutils.for_range_slice(builder, whole(0), overlaps, whole(_LANES)) as (first, _):
            builder.store(vector([float("inf")] * _LANES), least)
            with cgutils.for_range(builder, choices) as choice:
                source = builder.add(builder.lshr(first, bits_in), builder.mul(choice.index, pitch))
                entry = builder.add(builder.shl(first, bits_out), builder.mul(choice.index, whole(_LANES)))
                so_far = widen(builder.load(at(old, source, narrow), align=4), spread.literal_value)
                miss = builder.fsub(builder.load(at(values, entry, vector), align=4), targets)
                cost = builder.fadd(builder.fmul(miss, miss, flags=["contract"]), so_far, flags=["contract"])
                best = builder.load(least)
                builder.store(builder.select(builder.fcmp_ordered("<", best, cost), best, cost), least)
            builder.store(builder.load(least), at(out, first, vector), align=4)
        return context.get_dummy_value()

    return types.void(costs, before, table, types.float32, types.int64, types.int64, spread), generate


@njit(nogil=True)
def _advance(tile, history, tables, bits, stride, first):
    """Once round the ring, from value `first` and the costs in history[0]."""
    before = history[0]
    for step in range(1, 257):
        index = (first + step - 1) & 255
        costs = history[-1 - (step & 1) if step % stride else step // stride]
        table, target, entering, leaving = tables[index & 1], tile[index], bits[index & 1], bits[~index & 1]
        if entering == 1:
            _relax(costs, before, table, target, entering, leaving, 1)
        elif entering == 2:
            _relax(costs, before, table, target, entering, leaving, 2)
        elif entering == 3:
            _relax(costs, before, table, target, entering, leaving, 3)
        elif entering == 4:
            _relax(costs, before, table, target, entering, leaving, 4)
        else:
            _relax(costs, before, table, target, entering, leaving, 5)
        before = costs


@njit(nogil=True)
def _trace(tile, states, history, values, bits, stride, first, overlap):
    """From the last overlap of `_advance` back to the seam, which it returns. A `word` joins a stride's states."""
    for end in range(256 - first, 0, -stride):
        width = 16 + (stride - 1) // 2 * bits[0] + stride // 2 * bits[1]
        best, least = overlap, np.inf
        for word in range(overlap, 1 << width, 1 << (16 - bits[end & 1])):
            rest, cost = word, 0.0
            for index in range(end - 1, end - 1 - stride, -1):
                cost += (values[rest & 0xFFFF] - tile[index]) ** 2
                rest >>= bits[index & 1]
            cost += history[(first + end) // stride - 1, rest]
            if cost < least:
                best, least = word, cost
        for index in range(end - 1, end - 1 - stride, -1):
            states[index] = best & 0xFFFF
            best >>= bits[index & 1]
        overlap = best
    return overlap


@njit(nogil=True)
def _search(tiles, states, history, tables, values, bits, stride):
    for index in range(len(tiles)):
        history[0], seam = 0, 0
        for first in (128, 0):
            _advance(tiles[index], history, tables, bits, stride, first)
            last = history[256 // stride].argmin() if first else seam
            seam = _trace(tiles[index], states[index], history, values, bits, stride, first, last)
            history[0] = _NEVER
            history[0, seam] = 0
