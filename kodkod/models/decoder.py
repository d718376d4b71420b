"""The parts that families are composed of, under Llama's tensor names."""

from collections.abc import Callable
from dataclasses import replace

from kodkod.errors import KodkodError
from kodkod.kernels.ops.activations import Activation
from kodkod.models.config import Config
from kodkod.models.rope import read_rope
from kodkod.models.specs import (
    Architecture,
    BlockSpec,
    FeedForwardSpec,
    Fused,
    MatrixSpec,
    MixerSpec,
    MlpSpec,
    NormSpec,
    SelfAttentionSpec,
)

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "relu2": "relu2",
}


class Decoder:
    """Builds specs from a config. Each method describes a part as Llama has it, for a family to `replace` in."""

    def __init__(self, config: Config, norm_offset: float = 0.0, activation_key: str = "hidden_act") -> None:
        self.config, self._norm_offset = config, norm_offset
        self.hidden, self.heads = config.count("hidden_size"), config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_dim = config.count("head_dim", self.hidden // self.heads)
        if self.heads % self.kv_heads:
            raise config.wrong("num_key_value_heads", f"a divisor of num_attention_heads ({self.heads})")
        if self.head_dim % 2:
            raise config.wrong("head_dim", "even")
        if (activation := config.text(activation_key, "silu")) not in _ACTIVATIONS:
            raise KodkodError(
                f"{config.where} asks for the activation '{activation}', which kodkod does not support. "
                "Use a model with 'silu', 'gelu_pytorch_tanh' or 'relu2'."
            )
        self.activation = _ACTIVATIONS[activation]

    def name(self, layer: int, part: str) -> str:
        return f"{self.config.prefix}.layers.{layer}.{part}"

    def norm(self, name: str, width: int | None = None) -> NormSpec:
        return NormSpec(name, width or self.hidden, self.config.number("rms_norm_eps", 1e-6), self._norm_offset)

    def attention(
        self,
        layer: int,
        window: int | None = None,
        *,
        head_norms: bool = False,
        rope: Config | None = None,
        part: str = "self_attn",
    ) -> SelfAttentionSpec:
        """A layer's attention. `rope` is a config to read the position encoding from, in place of the model's."""
        name, dim = self.name(layer, part), self.head_dim
        query_norm, key_norm = (self.norm(f"{name}.{side}_norm", dim) for side in "qk")
        return SelfAttentionSpec(
            query=MatrixSpec(f"{name}.q_proj", self.hidden, self.heads * dim),
            key=MatrixSpec(f"{name}.k_proj", self.hidden, self.kv_heads * dim),
            value=MatrixSpec(f"{name}.v_proj", self.hidden, self.kv_heads * dim),
            output=MatrixSpec(f"{name}.o_proj", self.heads * dim, self.hidden),
            head_dim=dim,
            rope=read_rope(rope or self.config, dim),
            scale=dim**-0.5,
            window=window,
            norms=(query_norm, key_norm) if head_norms else (),
        )

    def mlp(self, layer: int, part: str = "mlp", width_key: str = "intermediate_size") -> MlpSpec:
        name, inner = self.name(layer, part), self.config.count(width_key)
        gate, up = (MatrixSpec(f"{name}.{matrix}_proj", self.hidden, inner) for matrix in ("gate", "up"))
        return MlpSpec(gate, up, MatrixSpec(f"{name}.down_proj", inner, self.hidden), self.activation)

    def fused_mlp(self, layer: int) -> MlpSpec:
        mlp = self.mlp(layer)
        gate, up = fuse(self.name(layer, "mlp.gate_up_proj"), *mlp.entry)
        return replace(mlp, gate=gate, up=up)

    def block(self, layer: int, attention: MixerSpec, mlp: FeedForwardSpec | None = None) -> BlockSpec:
        before, between = (self.norm(self.name(layer, f"{part}_layernorm")) for part in ("input", "post_attention"))
        return BlockSpec(before, attention, between, mlp or self.mlp(layer))

    def model(self, family: str, block: Callable[[int], BlockSpec]) -> Architecture:
        config = self.config
        blocks = tuple(map(block, range(config.count("num_hidden_layers"))))
        lengths = [each.attention.rope.positions for each in blocks if each.attention.cache == "pages"]
        if not lengths:
            raise config.wrong("layer_types", "a list with at least one full_attention")
        return Architecture(
            family=family,
            embedding=f"{config.prefix}.embed_tokens",
            blocks=blocks,
            norm=self.norm(f"{config.prefix}.norm"),
            head=MatrixSpec(config.head, self.hidden, config.count("vocab_size")),
            tied=config.flag("tie_word_embeddings", False),
            positions=max(lengths),
        )


def fuse(name: str, *matrices: MatrixSpec) -> list[MatrixSpec]:
    """Marks matrices as possibly stored fused under `name`, with their outputs in this order."""
    starts = (sum(before.out_features for before in matrices[:index]) for index in range(len(matrices)))
    return [replace(each, fused=Fused(name, first)) for each, first in zip(matrices, starts, strict=True)]
