"""gpt-oss: attention with sinks and a window in every other layer, and biased experts with a clamped SwiGLU."""

from dataclasses import replace

from kodkod.kernels.ops.activations import ClampedSwiglu
from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.moe import read_moe
from kodkod.models.specs import Architecture, BlockSpec, MatrixSpec, MlpSpec, MoeSpec
from kodkod.models.window import read_window

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_SIZES = {"head_dim": 64, "num_key_value_heads": 8, "num_local_experts": 128, "num_experts_per_tok": 4}


def gpt_oss(config: Config) -> Architecture:
    config = config.with_defaults(max_position_embeddings=131072, rope_theta=150000.0, rope_parameters=_YARN)
    config = config.with_defaults(sliding_window=128, rms_norm_eps=1e-5, **_SIZES)
    parts = Decoder(config)
    # The config names SiLU, which no implementation reads.
    parts.activation = ClampedSwiglu(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0))

    def block(layer: int) -> BlockSpec:
        attention = parts.attention(layer, read_window(config, layer, slides=layer % 2 == 0))
        sinks, biased = parts.name(layer, "self_attn.sinks"), config.flag("attention_bias", True)
        return parts.block(layer, replace(attention, sinks=sinks, needs_bias=biased), _experts(parts, layer))

    return parts.model("gpt-oss", block)


def _experts(parts: Decoder, layer: int) -> MoeSpec:
    def stacked(matrix: MatrixSpec, first: int, step: int) -> MatrixSpec:
        assert matrix.fused is not None
        return replace(matrix, fused=replace(matrix.fused, first=first, step=step, transposed=True))

    def interleaved(mlp: MlpSpec) -> MlpSpec:
        gate, up = (stacked(matrix, first, 2) for first, matrix in enumerate(mlp.entry))
        return replace(mlp, gate=gate, up=up, down=stacked(mlp.down, 0, 1))

    moe = read_moe(parts, layer, "intermediate_size", normalised=True)
    router = replace(moe.router, name=parts.name(layer, "mlp.router"))
    return replace(moe, router=router, experts=tuple(map(interleaved, moe.experts)), biased=True)
