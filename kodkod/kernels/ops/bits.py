"""Little-endian bit strings in tensors."""

import torch
import torch.nn.functional as F
from torch import Tensor


def unpack(words: Tensor, bits: int, dim: int) -> Tensor:
    """Reads int32 words along `dim` as a string of `bits`-wide fields: `bits` words become 32 int32 fields."""
    dim %= words.dim()
    trailing = (1,) * (words.dim() - dim - 1)
    if 32 % bits == 0:
        shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device).view(-1, *trailing)
        return ((words.unsqueeze(dim + 1) >> shifts) & ((1 << bits) - 1)).flatten(dim, dim + 1)
    start = torch.arange(0, 32 * bits, bits, dtype=torch.int32, device=words.device)
    offset = (start % 32).view(-1, *trailing)
    in_first = (32 - offset).clamp(max=bits)
    runs = torch.unflatten(words, dim, (-1, bits))
    low = (runs.index_select(dim + 1, start // 32) >> offset) & ((1 << in_first) - 1)
    high = runs.index_select(dim + 1, (start + bits - 1) // 32) << in_first
    return ((low | high) & ((1 << bits) - 1)).flatten(dim, dim + 1)


def pack(fields: Tensor, bits: int, word_bits: int = 32) -> Tensor:
    """The inverse of `unpack` along the last axis. Words may be narrower than the int32 that holds them."""
    runs = torch.unflatten(fields, -1, (-1, word_bits))
    start = torch.arange(0, word_bits * bits, bits, dtype=torch.int32, device=fields.device)
    shifted = runs.long() << (start % word_bits)
    words = shifted.new_zeros((*runs.shape[:-1], bits + 1))
    words.index_add_(-1, start // word_bits, shifted & ((1 << word_bits) - 1))
    words.index_add_(-1, start // word_bits + 1, shifted >> word_bits)
    return words[..., :bits].int().flatten(-2)


def _spacings(bits: int) -> list[tuple[int, int]]:
    """Eight fields of an int64 close up in three rounds. In each, those under the mask stay, and their neighbours move
    down by the gap."""
    return [
        (sum(((1 << bits * count) - 1) << at for at in range(0, 64, 16 * count)), (8 - bits) * count)
        for count in (1, 2, 4)
    ]


def pack_bytes(fields: Tensor, bits: int) -> Tensor:
    """uint8 [rows, fields] -> uint8 [rows, bytes], with zeros after the last field. Far faster than `pack`."""
    count = fields.shape[1]
    if bits == 8:
        return fields.contiguous().flatten().view(-1, count)
    eights = F.pad(fields, (0, -count % 8)).flatten().view(torch.int64)
    moved = torch.empty_like(eights)
    for index, (mask, gap) in enumerate(_spacings(bits)):  # in place, as the padding has made a copy
        torch.bitwise_right_shift(eights, gap, out=moved).bitwise_and_(mask << (bits << index))
        eights.bitwise_and_(mask).bitwise_or_(moved)
    string = eights.view(torch.uint8).view(len(fields), -1, 8)[:, :, :bits].flatten(1)
    return string[:, : (count * bits + 7) // 8].contiguous().flatten().view(len(fields), -1)


def unpack_bytes(string: Tensor, bits: int) -> Tensor:
    """The inverse of `pack_bytes`: as many fields as fit whole in each row."""
    rows, size = string.shape
    if bits == 8:
        return string
    eights = F.pad(F.pad(string, (0, -size % bits)).reshape(-1, bits), (0, 8 - bits)).flatten().view(torch.int64)
    for index, (mask, gap) in reversed(list(enumerate(_spacings(bits)))):
        eights = eights & mask | (eights & (mask << (bits << index))) << gap
    return eights.view(torch.uint8).view(rows, -1)[:, : 8 * size // bits]
