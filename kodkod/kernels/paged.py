"""What paged attention is told: the shape of a layer, its position encoding, and where a step's tokens live."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

GROUP = 32
"""Cached values that share a Hadamard rotation and a scale."""


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # multiplies q.k before the softmax
    window: int | None  # a token sees this many tokens, itself included; None sees all
    key_bits: int  # 2 to 8, or 16 for FP16
    value_bits: int
    page_size: int

    @property
    def stored_dim(self) -> int:
        """A head's width in the cache: whole groups, padded with zeros."""
        return -(-self.head_dim // GROUP) * GROUP

    @property
    def page_bytes(self) -> int:
        """One page of one layer, in every tier."""
        group_bytes = sum(4 * bits + (2 if bits < 16 else 0) for bits in (self.key_bits, self.value_bits))
        return self.page_size * self.kv_heads * self.stored_dim // GROUP * group_bytes


@dataclass(frozen=True)
class Rotary:
    """Rotary position tables, float32 [positions, head_dim / 2]. Dimension i turns with i + head_dim / 2."""

    cos: Tensor
    sin: Tensor


@dataclass(frozen=True)
class HeadNorms:
    """RMSNorm of each query and key head, applied before the rotation."""

    query: Tensor  # float32 [heads, head_dim]
    key: Tensor  # float32 [kv_heads, head_dim]
    eps: float


@dataclass(frozen=True)
class Prefill:
    """A sequence that brings several tokens to a step."""

    count: int  # tokens in this step
    length: int  # tokens in the cache after this step


@dataclass(frozen=True)
class PagedStep:
    """Where a step's T tokens go, and what its S sequences see.

    The first `decodes` sequences bring one token each, and everything about them is read from the tensors, so a step
    with no `prefills` can be captured in a graph. The tokens of `prefills` follow in order.
    """

    positions: Tensor  # int32 [T]
    slots: Tensor  # int32 [T]: page * page_size + offset
    tables: Tensor  # int32 [S, any width], rows contiguous; entries past a sequence's length are never read
    lengths: Tensor  # int32 [S]: tokens in the cache after this step, at least 1
    decodes: int
    prefills: tuple[Prefill, ...]


Attend = Callable[[Tensor, Tensor, Tensor, PagedStep], Tensor]
"""One layer's attention and its cache. Takes q [T, heads * head_dim] and k and v [T, kv_heads * head_dim] as projected,
applies head norms and positions, appends to the cache, and returns q's shape."""
