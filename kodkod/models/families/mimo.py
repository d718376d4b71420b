"""MiMo-7B: Qwen2 with an MTP head."""

from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.families.qwen import qwen2
from kodkod.models.specs import Architecture, MatrixSpec, MtpSpec


class _HeadParts(Decoder):
    def name(self, layer: int, part: str) -> str:
        return f"{self.config.prefix}.mtp_layers.{layer}.{part}"


def mimo(config: Config) -> Architecture:
    parts = _HeadParts(config.with_defaults(max_position_embeddings=32768))
    head = MtpSpec(
        embedding_norm=parts.norm(parts.name(0, "token_layernorm")),
        state_norm=parts.norm(parts.name(0, "hidden_layernorm")),
        fusion=MatrixSpec(parts.name(0, "input_proj"), 2 * parts.hidden, parts.hidden),
        block=parts.block(0, replace(parts.attention(0), needs_bias=True)),
        norm=parts.norm(parts.name(0, "final_layernorm")),
        promised=bool(config.values.get("num_nextn_predict_layers")),
        state_first=True,
    )
    return replace(qwen2(config), family="MiMo", mtp=head)
