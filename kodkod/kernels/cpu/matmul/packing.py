"""How the CPU holds integer codes.

A byte dot product wants a *dot4 group* in each lane: the codes of four consecutive rows of one column, a byte each. A
*run* of 32 rows is 8 of them, and takes one word for each bit of its width. They lie whole in those words as far as
they fit, so that a shift and a mask give them, and the rest are pieced together from the bits that are left.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self, TypeVar

RUN = 32
DOT4_GROUPS = RUN // 4


class PackedPiece(NamedTuple):
    word: int
    start: int  # the lowest bit in each byte of that word
    length: int
    place: int  # the lowest bit in the code


class _Words(Protocol):
    def __rshift__(self, other: int, /) -> Self: ...
    def __lshift__(self, other: int, /) -> Self: ...
    def __and__(self, other: int, /) -> Self: ...


_W = TypeVar("_W", bound=_Words)


@functools.cache
def pieces(bits: int) -> tuple[tuple[PackedPiece, ...], ...]:
    """Where the bits of each dot4 group lie in a run's words."""
    whole = 8 // bits
    dot4s: list[tuple[PackedPiece, ...]] = [
        (PackedPiece(w, at * bits, bits, 0),) for w in range(bits) for at in range(whole)
    ]
    spare = [(word, bit) for word in range(bits) for bit in range(whole * bits, 8)]
    for first in range(0, len(spare), bits):
        own = spare[first : first + bits]
        starts = [place for place, (word, _) in enumerate(own) if place == 0 or own[place - 1][0] != word]
        ends = [*starts[1:], bits]
        dot4s.append(
            tuple(PackedPiece(*own[start], end - start, start) for start, end in zip(starts, ends, strict=True))
        )
    return tuple(dot4s)


def dot4(words: Sequence[_W], bits: int, index: int) -> _W:
    """Extracts a dot4 group from a run's int32 words, which may be a kernel's vectors or tensors."""
    parts = []
    for word, start, length, place in pieces(bits)[index]:
        moved = words[word] >> (start - place) if start >= place else words[word] << (place - start)
        parts.append(moved if length == 8 else moved & ((1 << length) - 1 << place) * 0x01010101)
    return functools.reduce(operator.or_, parts)


def interleaved(stride: int) -> list[int]:
    """The rows of a run, dot4 group by dot4 group, if its words are a plain string of codes with `stride` in a byte.
    So codes of 2 or 4 bits need not be rearranged, if the inputs are."""
    return [
        group // stride * 4 * stride + group % stride + stride * at for group in range(DOT4_GROUPS) for at in range(4)
    ]
