"""What a family says about its layers: names and sizes, with no tensors and no torch."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Protocol

from kodkod.kernels.ops.activations import Activation

Shapes = Mapping[str, tuple[int, ...]]
"""Tensors by name. A layer's `plain` ones are those that are neither its `matrices`, nor norms, nor biases."""

IDENTITY_EPS = 2.0**80


@dataclass(frozen=True)
class Fused:
    """Where a model that no ExLlama converter has touched keeps a matrix: among the outputs of a larger one."""

    name: str
    first: int
    expert: int | None = None  # the larger one is then a tensor [experts, outputs, inputs], named without ".weight"
    step: int = 1  # from one of the matrix's outputs to the next: 2 where gate and up are interleaved
    transposed: bool = False  # unquantized experts are stacked as [experts, inputs, outputs]


@dataclass(frozen=True)
class MatrixSpec:
    """A linear layer, in whatever format it is stored."""

    name: str
    in_features: int
    out_features: int
    fused: Fused | None = field(default=None, compare=False)

    @property
    def size(self) -> int:
        return self.in_features * self.out_features


@dataclass(frozen=True)
class NormSpec:
    name: str
    width: int
    eps: float
    offset: float = 0.0  # added to the stored weight
    factor: float = 1.0  # multiplies that sum
    weighted: bool = True  # or no weight is stored, and it counts as 1
    centred: bool = False  # a LayerNorm without a bias. Only before a half, of each head, or before the logits

    @property
    def plain(self) -> Shapes:
        """The further tensors of something that stands in a norm's place."""
        return {}

    @classmethod
    def unweighted(cls, width: int, eps: float, factor: float = 1.0) -> "NormSpec":
        return cls("", width, eps, factor=factor, weighted=False)

    @classmethod
    def identity(cls, width: int) -> "NormSpec":
        """What stands where a block has no norm: an epsilon that swallows any mean square, and a factor that undoes
        it. Both are powers of two, so the norm's kernels pass each value on as it is."""
        return cls.unweighted(width, IDENTITY_EPS, IDENTITY_EPS**0.5)


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]  # radians per position, for each rotated pair. These come first in a head
    pairs: int  # in a head, rotated or not
    magnitude: float  # multiplies the rotated pairs
    positions: int  # the length that the model is meant for
    interleaved: bool = False  # pair p is dimensions 2p and 2p + 1, and not p and p + len(frequencies)
    short: tuple[int, tuple[float, ...]] | None = None  # a length, and the frequencies of contexts within it
    query_growth: tuple[float, int] | None = None  # (b, n): queries are multiplied by 1 + b * log(1 + position // n)
    alpha: float = 1.0  # what rope_alpha came to, which is the same in every layer

    def within(self, length: int) -> "RopeSpec":
        """The encoding for contexts of up to `length` tokens."""
        if self.short is None or length > self.short[0]:
            return self
        return replace(self, frequencies=self.short[1], short=None)


@dataclass(frozen=True)
class SelfAttentionSpec:
    query: MatrixSpec
    key: MatrixSpec
    value: MatrixSpec | None  # None: the values are the keys as projected
    output: MatrixSpec
    head_dim: int
    rope: RopeSpec
    scale: float  # multiplies q.k
    window: int | None = None
    norms: tuple[NormSpec, ...] = ()  # if any, the queries' and then the keys': of each head, or as wide as all
    needs_bias: bool = False  # on query, key and value; a bias that is stored is used either way
    softcap: float | None = None  # a score s becomes softcap * tanh(s / softcap)
    gated: bool = False  # in `query`, each head is followed by as many gates, whose sigmoids multiply its result
    gate: MatrixSpec | None = None  # such gates from a matrix of their own
    sinks: str | None = None  # a tensor [heads]: for each, the score of a token that has no value
    value_eps: float | None = None  # of an RMSNorm without weights, of each value head
    borrows: bool = False  # the keys and values are those cached by the earlier layer that has the same `key`
    lends: bool = False  # it is that earlier layer
    cache: ClassVar[Literal["pages"]] = "pages"

    @property
    def heads(self) -> int:
        return self.output.in_features // self.head_dim

    @property
    def kv_heads(self) -> int:
        return self.key.out_features // self.head_dim

    @property
    def qkv(self) -> tuple[MatrixSpec, ...]:
        """Those of the three that the layer has itself."""
        return (self.query,) if self.borrows else tuple(each for each in (self.query, self.key, self.value) if each)

    @property
    def matrices(self) -> tuple[MatrixSpec, ...]:
        return *self.qkv, *([self.gate] if self.gate else []), self.output

    @property
    def plain(self) -> Shapes:
        return {self.sinks: (self.heads,)} if self.sinks else {}

    @property
    def normed_together(self) -> bool:
        """Whether `norms` span all the heads."""
        return bool(self.norms) and self.norms[0].width > self.head_dim


@dataclass(frozen=True)
class DeltaNetSpec:
    """Gated delta-net (arXiv 2412.06464), which keeps a state of fixed size in place of keys and values."""

    name: str
    qkv: MatrixSpec  # all queries, then all keys, then all values
    gate: MatrixSpec
    output: MatrixSpec
    strength: MatrixSpec  # of each value head's update, before a sigmoid. Never quantized
    decay: MatrixSpec  # of each value head's state, before a softplus. Never quantized
    norm: NormSpec  # of each value head's result
    key_heads: int
    key_dim: int
    taps: int  # of the causal convolution over `qkv`
    sigmoid_gate: bool = False  # the gate's activation, in place of SiLU
    # If given, these are stored in place of `qkv` with `gate`, and of `strength` with `decay`. Each has all that
    # belongs to one key head, in that order, before the next key head's.
    interleaved: tuple[MatrixSpec, MatrixSpec] | None = None
    cache: ClassVar[Literal["state"]] = "state"
    window: ClassVar[None] = None

    @property
    def value_heads(self) -> int:
        return self.decay.out_features

    @property
    def value_dim(self) -> int:
        return self.norm.width

    @property
    def matrices(self) -> tuple[MatrixSpec, ...]:
        return (self.interleaved[0], self.output) if self.interleaved else (self.qkv, self.gate, self.output)

    @property
    def small(self) -> tuple[MatrixSpec, ...]:
        """The matrices of the strengths and decays."""
        return self.interleaved[1:] if self.interleaved else (self.strength, self.decay)

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        return (self.norm,)

    @property
    def plain(self) -> Shapes:
        filters = {f"{self.name}.conv1d.weight": (self.qkv.out_features, 1, self.taps)}
        by_head = {f"{self.name}.{part}": (self.value_heads,) for part in ("A_log", "dt_bias")}
        return {**plain_weights(*self.small), **filters, **by_head}


@dataclass(frozen=True)
class XieluSpec:
    """An xIELU activation, whose four numbers are tensors under `name`."""

    name: str

    @property
    def plain(self) -> Shapes:
        shapes: Shapes = {"alpha_p": (1,), "alpha_n": (1,), "beta": (), "eps": ()}
        return {f"{self.name}.{part}": shape for part, shape in shapes.items()}


@dataclass(frozen=True)
class MlpSpec:
    gate: MatrixSpec | None
    up: MatrixSpec
    down: MatrixSpec
    activation: Activation | XieluSpec = "silu"
    experts: ClassVar[None] = None

    @property
    def entry(self) -> tuple[MatrixSpec, ...]:
        """The matrices that take the layer's input."""
        return (self.up,) if self.gate is None else (self.gate, self.up)

    @property
    def matrices(self) -> tuple[MatrixSpec, ...]:
        return *self.entry, self.down

    @property
    def plain(self) -> Shapes:
        return self.activation.plain if isinstance(self.activation, XieluSpec) else {}


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of experts. A token goes through the `active` experts that score highest, as `Routing` describes."""

    router: MatrixSpec  # never quantized
    experts: tuple[MlpSpec, ...]
    active: int
    normalised: bool  # the chosen experts' weights are made to add up to 1, before they are scaled
    shared: MlpSpec | None = None  # takes every token
    shared_gate: MatrixSpec | None = None  # one output, whose sigmoid weights `shared`. Never quantized
    sigmoid: bool = False  # an expert's weight is the sigmoid of its score, and not a softmax
    choice_bias: str | None = None  # a tensor [experts], added to the weights only to choose among them
    groups: tuple[int, int] = (1, 1)  # of how many groups of experts, how many a token may use
    factor: float = 1.0  # multiplies every weight
    expert_scales: str | None = None  # a tensor [experts] that multiplies the weights too
    fp32_scores: bool = False  # the router's results are never rounded to the activation dtype
    biased: bool = False  # the router and every matrix of the routed experts have a bias
    latent: tuple[MatrixSpec, ...] = ()  # the matrices into and out of the routed experts' width, if it is their own
    # The routed experts' SwiGLU would overflow FP16, so it is divided by this, and their weights are multiplied. In
    # EXL3, their up matrices are stored divided.
    up_divisor: float = 1.0

    @property
    def matrices(self) -> tuple[MatrixSpec, ...]:
        return *(matrix for mlp in (*self.experts, self.shared) if mlp for matrix in mlp.matrices), *self.latent

    @property
    def plain(self) -> Shapes:
        vectors = self.choice_bias, self.expert_scales, f"{self.router.name}.bias" if self.biased else None
        return plain_weights(self.router, self.shared_gate) | {name: (len(self.experts),) for name in vectors if name}


@dataclass(frozen=True)
class Absent:
    """The half that a block lacks. Its norm is `NormSpec.identity`."""

    cache: ClassVar[None] = None
    window: ClassVar[None] = None
    experts: ClassVar[None] = None
    matrices: ClassVar[tuple[MatrixSpec, ...]] = ()
    norms: ClassVar[tuple[NormSpec, ...]] = ()
    plain: ClassVar[Shapes] = {}


class _Mixer(Protocol):
    @property
    def matrices(self) -> tuple[MatrixSpec, ...]:
        """Those that converters quantize, with the output last."""

    @property
    def norms(self) -> tuple[NormSpec, ...]: ...
    @property
    def plain(self) -> Shapes: ...
    @property
    def window(self) -> int | None: ...


class PagedMixerSpec(_Mixer, Protocol):
    """A token mixer that keeps something for each token, in pages."""

    @property
    def cache(self) -> Literal["pages"]: ...
    @property
    def rope(self) -> RopeSpec: ...


class RecurrentMixerSpec(_Mixer, Protocol):
    """A token mixer that keeps a state of fixed size for each sequence."""

    @property
    def cache(self) -> Literal["state"]: ...


MixerSpec = PagedMixerSpec | RecurrentMixerSpec | Absent
FeedForwardSpec = MlpSpec | MoeSpec | Absent


@dataclass(frozen=True)
class BlockSpec:
    """A token mixer and a feed-forward layer, each behind a norm. A family whose block is wired otherwise subclasses
    this, and lists the subclass in the engine's `BLOCKS` and in the converter's."""

    attention_norm: NormSpec
    attention: MixerSpec
    mlp_norm: NormSpec
    mlp: FeedForwardSpec
    result_norms: tuple[NormSpec, NormSpec] | None = None  # post-norms, of what each half adds to the residual
    parallel: bool = False  # the second half does not see what the first adds. Their norms differ only in weights

    @property
    def carried(self) -> int:
        """The columns that the converter's rows need after the residual, for what this block takes from earlier ones.
        The first is the token's id, and the others start as zeros."""
        return 0

    @property
    def matrices(self) -> tuple[MatrixSpec, ...]:
        """The matrices that converters quantize."""
        return self.attention.matrices + self.mlp.matrices

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        """Those with a stored weight."""
        norms = self.attention_norm, self.mlp_norm, *self.attention.norms, *(self.result_norms or ())
        return tuple(norm for norm in dict.fromkeys(norms) if norm.weighted)

    @property
    def plain(self) -> Shapes:
        return {**self.attention.plain, **self.mlp.plain}


@dataclass(frozen=True)
class MtpSpec:
    """A multi-token prediction head, which borrows the model's embedding and projection to logits.

    `fusion` takes the normed embedding of a token, and then the normed state of the token before. That state is the
    model's after its final norm, or the head's own after `norm`.
    """

    embedding_norm: NormSpec
    state_norm: NormSpec
    fusion: MatrixSpec
    block: BlockSpec  # with full attention
    norm: NormSpec
    promised: bool  # by the config, which may say so of files that lack the head
    state_first: bool = False  # `fusion` takes its two inputs the other way round

    @property
    def matrices(self) -> tuple[MatrixSpec, ...]:
        return self.fusion, *self.block.matrices

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        return self.embedding_norm, self.state_norm, *self.block.norms, self.norm

    def is_among(self, tensors: Container[str]) -> bool:
        """Whether a checkpoint has any of the head's norms, which keep their names in every format."""
        return any(f"{norm.name}.weight" in tensors for norm in self.norms)


@dataclass(frozen=True)
class PerLayerInputsSpec:
    """An input of `norm.width` for each layer, made from the token alone: its row of `table` times sqrt(norm.width),
    plus the normed projection of its embedding over sqrt(hidden), all over sqrt(2). Converters quantize none of it."""

    table: MatrixSpec  # from tokens to the inputs of all layers, side by side
    projection: MatrixSpec
    norm: NormSpec

    @property
    def plain(self) -> Shapes:
        table = {f"{self.table.name}.weight": (self.table.in_features, self.table.out_features)}
        return {**table, **plain_weights(self.projection), f"{self.norm.name}.weight": (self.norm.width,)}


@dataclass(frozen=True)
class Architecture:
    family: str
    embedding: str
    blocks: tuple[BlockSpec, ...]
    norm: NormSpec
    head: MatrixSpec
    tied: bool  # the embedding may replace a head that is not stored
    positions: int  # the length that the model is meant for
    embedding_scale: float = 1.0
    softcap: float | None = None  # a logit s becomes softcap * tanh(s / softcap)
    mtp: MtpSpec | None = None  # where the family keeps such a head, if the checkpoint has one
    embedding_norm: NormSpec | None = None  # unweighted, after `embedding_scale`
    streams: int = 1  # the residual starts as this many copies of the embedding, side by side
    per_layer_inputs: PerLayerInputsSpec | None = None

    @property
    def plain(self) -> Shapes:
        """The tensors outside the blocks, but for the embedding, the final norm and the head."""
        return {} if self.per_layer_inputs is None else self.per_layer_inputs.plain

    @property
    def per_layer_width(self) -> int:
        return 0 if self.per_layer_inputs is None else self.per_layer_inputs.table.out_features

    @property
    def lenders(self) -> dict[int, int]:
        """For each block that reads an earlier one's cache, that one."""
        mixers = [(at, b.attention) for at, b in enumerate(self.blocks) if isinstance(b.attention, SelfAttentionSpec)]
        lending = {mixer.key: at for at, mixer in mixers if mixer.lends}
        return {at: lending[mixer.key] for at, mixer in mixers if mixer.borrows}

    @property
    def residual_width(self) -> int:
        """Of the rows that pass from one device to the next, which end in any per-layer inputs."""
        return self.streams * self.hidden_size + self.per_layer_width

    @property
    def hidden_size(self) -> int:
        return self.head.in_features

    @property
    def vocab_size(self) -> int:
        return self.head.out_features

    @property
    def attentions(self) -> list[PagedMixerSpec]:
        return [block.attention for block in self.blocks if block.attention.cache == "pages"]

    @property
    def recurrent(self) -> bool:
        return any(block.attention.cache == "state" for block in self.blocks)

    def short_length(self, max_seq_len: int) -> int:
        """The length up to which LongRoPE uses its short frequencies, or 0 if no sequence can outgrow it."""
        short = self.attentions[0].rope.short
        return short[0] if short is not None and short[0] < max_seq_len else 0


def plain_weights(*matrices: MatrixSpec | None) -> dict[str, tuple[int, ...]]:
    return {f"{matrix.name}.weight": (matrix.out_features, matrix.in_features) for matrix in matrices if matrix}
