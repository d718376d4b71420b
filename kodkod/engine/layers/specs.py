"""What a family says about its layers: names and sizes, with no tensors and no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Matrix:
    """A linear layer, in whatever format it is stored."""

    name: str
    in_features: int
    out_features: int

    @property
    def size(self) -> int:
        return self.in_features * self.out_features


@dataclass(frozen=True)
class NormSpec:
    name: str
    width: int
    eps: float


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]  # radians per position, for each of a head's head_dim / 2 pairs
    magnitude: float  # multiplies queries and keys
    positions: int  # the length that the model is meant for


@dataclass(frozen=True)
class SelfAttentionSpec:
    query: Matrix
    key: Matrix
    value: Matrix
    output: Matrix
    head_dim: int
    window: int | None
    head_norms: tuple[NormSpec, NormSpec] | None  # of queries and of keys
    needs_bias: bool  # on query, key and value; a bias that is stored is used either way

    @property
    def heads(self) -> int:
        return self.query.out_features // self.head_dim

    @property
    def kv_heads(self) -> int:
        return self.key.out_features // self.head_dim

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.query, self.key, self.value, self.output


@dataclass(frozen=True)
class MlpSpec:
    gate: Matrix
    up: Matrix
    down: Matrix

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.gate, self.up, self.down


@dataclass(frozen=True)
class BlockSpec:
    attention_norm: NormSpec
    attention: SelfAttentionSpec
    mlp_norm: NormSpec
    mlp: MlpSpec

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.attention.matrices + self.mlp.matrices

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        return self.attention_norm, self.mlp_norm, *(self.attention.head_norms or ())


@dataclass(frozen=True)
class Architecture:
    family: str
    embedding: str
    blocks: tuple[BlockSpec, ...]
    norm: NormSpec
    head: Matrix
    tied: bool  # the embedding may stand in for a head that is not stored
    rope: RopeSpec

    @property
    def hidden_size(self) -> int:
        return self.head.in_features

    @property
    def vocab_size(self) -> int:
        return self.head.out_features
