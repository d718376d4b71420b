"""Qwen4's parts: a residual of several streams, embeddings of n-grams, and sparse attention."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from kodkod.models.specs import (
    BlockSpec,
    MatrixSpec,
    MtpSpec,
    NormSpec,
    RopeSpec,
    SelfAttentionSpec,
    Shapes,
    plain_weights,
)


@dataclass(frozen=True, kw_only=True)
class StreamMixerSpec(NormSpec):
    """Stands in a norm's place, as `ops.streams` describes. As a norm it spans all streams, and takes each alone."""

    streams: int
    down: MatrixSpec
    up: MatrixSpec
    inject: MatrixSpec | None

    @property
    def plain(self) -> Shapes:
        return plain_weights(self.down, self.up, self.inject)


@dataclass(frozen=True)
class NgramHash:
    """Head h takes row `offsets[h] + x % sizes[h]`, where x is the XOR of its tokens times their `multipliers`."""

    multipliers: tuple[int, ...]  # the newest token's first
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]


@dataclass(frozen=True)
class NgramSpec:
    """Hashed embeddings of the n-grams that a token ends. Each n from 2 up has as many heads, with a row each."""

    name: str
    longest: int
    heads: int
    end_token: int  # stands for itself and all that precedes it, as for all before the first token
    key: MatrixSpec
    value: MatrixSpec
    norms: tuple[NormSpec, ...]  # of the keys, the streams, and the convolution's inputs
    taps: int  # which lie `longest` tokens apart
    hash: NgramHash | None = None  # or it is in tensors

    @property
    def table(self) -> str:
        """What the names of the table's tensors begin with, and of the hash's."""
        return f"{self.name}.ple_embedding"

    @property
    def row_width(self) -> int:
        return self.key.in_features // self.heads

    @property
    def filters(self) -> str:
        return f"{self.name}.conv1d.weight"

    @property
    def reach(self) -> int:
        """The earlier tokens that one depends on directly."""
        return max((self.taps - 1) * self.longest, self.longest - 1)

    @property
    def plain(self) -> Shapes:
        return {**plain_weights(self.key, self.value), self.filters: (self.key.out_features, 1, self.taps)}


@dataclass(frozen=True)
class StreamBlockSpec(BlockSpec):
    attention_norm: StreamMixerSpec
    mlp_norm: StreamMixerSpec
    ngrams: NgramSpec | None = None  # added first

    @property
    def carried(self) -> int:
        return int(self.ngrams is not None)

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        return super().norms + (self.ngrams.norms if self.ngrams else ())

    @property
    def plain(self) -> Shapes:
        ngrams = self.ngrams.plain if self.ngrams else {}
        return {**super().plain, **self.attention_norm.plain, **self.mlp_norm.plain, **ngrams}


@dataclass(frozen=True, kw_only=True)
class StreamMtpSpec(MtpSpec):
    """A head whose state is the streams before the last mixer. `state_norm` and `fusion` take each stream alone, and
    the product of `embedding_fusion` is added to them all."""

    norm: StreamMixerSpec
    embedding_fusion: MatrixSpec

    @property
    def matrices(self) -> tuple[MatrixSpec, ...]:
        return self.embedding_fusion, *super().matrices


@dataclass(frozen=True)
class SparseAttentionSpec:
    """Gated attention to the blocks of tokens that an indexer chooses, as `ops.sparse` describes."""

    dense: SelfAttentionSpec
    index: MatrixSpec  # the index's queries, and then its one key
    index_norms: tuple[NormSpec, NormSpec]
    block: int
    kept: int

    cache: ClassVar[Literal["pages"]] = "pages"
    window: ClassVar[None] = None
    plain: ClassVar[Shapes] = {}

    @property
    def rope(self) -> RopeSpec:
        return self.dense.rope

    @property
    def matrices(self) -> tuple[MatrixSpec, ...]:
        return *self.dense.qkv, self.index, self.dense.output

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        return *self.dense.norms, *self.index_norms
