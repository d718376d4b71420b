"""How the CPU holds a block-quantized matrix, and the way back. Free of numba.

A panel's bytes are its columns of each tensor of `BlockWeights` in turn, so a matrix is no larger than it was. Only the
words may differ. Codes of 3, 5 or 6 bits are rearranged into dot4 groups, and FP8's are uint8 [depth, panel].
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kodkod.kernels.cpu.matmul.layouts import BlockLayout
from kodkod.kernels.cpu.matmul.packing import DOT4_GROUPS, RUN, dot4
from kodkod.kernels.ops.blocks.schemes import Scheme
from kodkod.kernels.ops.blocks.weights import BlockWeights


def rearranged(scheme: Scheme) -> bool:
    return 8 % scheme.bits > 0


def input_stride(scheme: Scheme) -> int:
    """How far apart the four rows of a dot4 group are."""
    return 1 if scheme.values == "grid" or rearranged(scheme) else 8 // scheme.bits


def field_rows(scheme: Scheme, runs: Any, factored: bool) -> Iterator[tuple[str, torch.dtype, Any]]:
    """The name, the type and the rows of each tensor, in a panel's order. `runs` is a number, or a kernel's value."""
    groups, blocks = ((runs * RUN + (size - 1)) // size for size in (scheme.group, scheme.block))
    steps = (groups * scheme.step_bits + 7) // 8
    fields = (
        ("words", torch.int32, runs * scheme.bits, True),
        ("signs", torch.int32, runs, scheme.signs),
        ("factors", torch.float32, 1, factored),
        ("scales", torch.float16, blocks, scheme.scaled),
        ("offsets", torch.float16, blocks, scheme.offsets),
        ("highs", torch.uint8, runs * high_bytes(scheme), scheme.high_bits),
        ("steps", torch.uint8, steps, scheme.step_bits),
        ("offset_steps", torch.uint8, steps, scheme.step_bits and scheme.offsets),
    )
    return ((name, dtype, rows) for name, dtype, rows, present in fields if present)


def high_bytes(scheme: Scheme) -> int:
    """What the high bits of a run's codes take in a column."""
    return RUN // scheme.width * scheme.high_bits // 8


def field_views(layout: BlockLayout) -> dict[str, Tensor]:
    """The matrix's tensors, each [panels, rows, panel], in its own memory."""
    views, start, width = {}, 0, layout.panel
    for name, dtype, rows in field_rows(layout.scheme, layout.depth // RUN, layout.factored):
        stop = start + rows * width * dtype.itemsize
        views[name], start = layout.panels[:, start:stop].view(dtype).view(-1, rows, width), stop
    return views


def restored(layout: BlockLayout) -> BlockWeights:
    """The same weights, on the layout's device and without a bias. Rearranged codes come back widened to 8 bits, since
    a dot4 group is then a word."""
    scheme, views, order = layout.scheme, field_views(layout), layout.order
    words = views.pop("words")
    (panels, _, width), runs = words.shape, layout.depth // RUN
    if scheme.values == "e4m3":
        codes = words.view(torch.uint8).view(panels, -1, 4, width).permute(1, 0, 3, 2)
        words = codes.contiguous().view(torch.int32).flatten(1)
    elif rearranged(scheme):
        packed = words.view(panels, runs, scheme.bits, width).unbind(2)
        words = words.new_empty(runs * DOT4_GROUPS, panels * width)
        for index, part in enumerate(words.view(runs, DOT4_GROUPS, panels, width).unbind(1)):
            part.copy_(dot4(packed, scheme.bits, index).transpose(0, 1))
        if scheme.values == "centred":
            words.view(torch.uint8).add_(128 - (1 << scheme.bits - 1))
        scheme = replace(scheme, bits=8)
    else:
        words = _in_columns(words)
    tensors = {name: _in_columns(view) for name, view in views.items()}
    if layout.factored:
        tensors["factors"] = tensors["factors"][0]
    if order is None:
        order = torch.arange(layout.depth, dtype=torch.int32, device=words.device)
    inputs, outputs = layout.features
    return BlockWeights(scheme, order, inputs, outputs, words, **tensors)


def _in_columns(view: Tensor) -> Tensor:
    return view.transpose(0, 1).clone(memory_format=torch.contiguous_format).flatten(1)
