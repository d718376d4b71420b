"""EXL2: groups of rows at 2 to 8 bits, in order of importance, with 4-bit scale codes."""

from itertools import pairwise

import torch

from kodkod.engine.formats.groups import regular_sections
from kodkod.engine.formats.stored import Layer, StoredQuantized, round_up
from kodkod.kernels.weights import GroupedWeights

_WIDTHS = (2, 3, 4, 5, 6, 8)


def find(layer: Layer) -> StoredQuantized:
    columns = round_up(layer.out_features, 32)
    size = layer.require("q_weight", (torch.int32,), None, columns)
    size += layer.require("q_scale", (torch.int32,), None, columns // 8)
    groups = layer.shape("q_scale")[0]
    size += layer.require("q_scale_max", (torch.float16,), groups)
    size += layer.require("q_groups", (torch.int16,), 2 * groups)
    size += layer.require("q_invperm", (torch.int32, torch.int16), layer.in_features)
    size += layer.require_bias(columns)
    return StoredQuantized("EXL2", layer, size, lambda device: _read(layer, device))


def _read(layer: Layer, device: torch.device) -> GroupedWeights:
    sections, sources = regular_sections(*_groups(layer))
    if any(section.rows % 32 for section in sections):
        raise layer.damaged("its q_groups changes the bit width inside a run of 32 rows")
    stored_row = layer.read("q_invperm")
    stored_row, order = (stored_row.int() & 0xFFFF if stored_row.dtype == torch.int16 else stored_row).sort()
    if not torch.equal(stored_row, torch.arange(layer.in_features, dtype=torch.int32)):
        raise layer.damaged("its q_invperm is not a permutation")
    return GroupedWeights(
        words=layer.read("q_weight", device),
        sections=sections,
        order=order.to(device, torch.int32),
        nibbles=layer.read("q_scale")[sources].to(device),
        # The quantizer chose its codes against this FP16 rounding, subnormals included.
        scales=(layer.read("q_scale_max")[sources] / 256).to(device),
        zero_offset=None,
        bias=layer.read_bias(device),
        in_features=layer.in_features,
        out_features=layer.out_features,
    )


def _groups(layer: Layer) -> tuple[list[int], list[int]]:
    """Each group's bit width and rows. The file gives the width and the first word."""
    table = (layer.read("q_groups").int() & 0xFFFF).tolist()
    widths, starts = table[::2], [*table[1::2], layer.shape("q_weight")[0]]
    bits = [32 * (end - start) for start, end in pairwise(starts)]
    if any(width not in _WIDTHS or n <= 0 or n % (16 * width) for width, n in zip(widths, bits, strict=True)):
        raise layer.damaged("its q_groups is not a table of EXL2 groups")
    sizes = [n // width for width, n in zip(widths, bits, strict=True)]
    if starts[0] != 0 or sum(sizes) != layer.in_features:
        raise layer.damaged(f"its groups hold {sum(sizes)} inputs where {layer.in_features} are expected")
    return widths, sizes
