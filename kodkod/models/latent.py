"""Multi-head latent attention, as DeepSeek-V3 has it."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from kodkod.errors import KodkodError
from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.rope import read_rope
from kodkod.models.specs import MatrixSpec, NormSpec, RopeSpec, Shapes

_EPS = 1e-6  # of the two inner norms, whatever the config says
_WIDEST_LATENT, _WIDEST_HEAD = 512, 384  # that the GPU's kernels have shared memory for


@dataclass(frozen=True)
class LatentAttentionSpec:
    """Attention whose keys and values are projected from one narrow latent. `kernels.ops.latent` has the terms."""

    query: MatrixSpec  # to the queries, or to their bottleneck
    down: MatrixSpec  # to the latent, and then the rotary key
    norm: NormSpec  # of the latent
    up: MatrixSpec  # to each head's plain key and value. Converters do not quantize it
    output: MatrixSpec
    heads: int
    rope: RopeSpec
    scale: float  # multiplies q.k
    bottleneck: tuple[NormSpec, MatrixSpec] | None = None  # what follows `query`
    cache: ClassVar[Literal["pages"]] = "pages"
    window: ClassVar[None] = None

    @property
    def value_dim(self) -> int:
        return self.output.in_features // self.heads

    @property
    def plain_dim(self) -> int:
        return self.up.out_features // self.heads - self.value_dim

    @property
    def matrices(self) -> tuple[MatrixSpec, ...]:
        return self.query, self.down, *(self.bottleneck[1:] if self.bottleneck else ()), self.output

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        return self.norm, *(self.bottleneck[:1] if self.bottleneck else ())

    @property
    def plain(self) -> Shapes:
        return {f"{self.up.name}.weight": (self.up.out_features, self.up.in_features)}


def latent_decoder(config: Config) -> Decoder:
    """The parts of such a model, to which the usual sizes of heads do not apply."""
    return Decoder(config.varied(head_dim=2, num_key_value_heads=1))


def read_latent(parts: Decoder, layer: int, *, rope_of_whole_head: bool = False) -> LatentAttentionSpec:
    """A layer's attention. With `rope_of_whole_head`, partial_rotary_factor is a share of a query, and not of its
    rotary part."""
    config, name, hidden, heads = parts.config, parts.name(layer, "self_attn"), parts.hidden, parts.heads
    rank, value = config.count("kv_lora_rank"), config.count("v_head_dim")
    plain, rotary = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    for key, most in (
        ("kv_lora_rank", _WIDEST_LATENT),
        ("qk_rope_head_dim", 128),
        ("qk_nope_head_dim", _WIDEST_HEAD - rotary),
    ):
        if config.count(key) > most:
            raise KodkodError(
                f"{config.where} sets '{key}' above {most}, which kodkod does not support. Use another model."
            )
    if rotary % 2:
        raise config.wrong("qk_rope_head_dim", "even")
    query, bottleneck = MatrixSpec(f"{name}.q_proj", hidden, heads * (plain + rotary)), None
    if config.unless_null("q_lora_rank") is not None:
        width = config.count("q_lora_rank")
        bottleneck = (
            NormSpec(f"{name}.q_a_layernorm", width, _EPS),
            MatrixSpec(f"{name}.q_b_proj", width, query.out_features),
        )
        query = MatrixSpec(f"{name}.q_a_proj", hidden, width)
    return LatentAttentionSpec(
        query=query,
        down=MatrixSpec(f"{name}.kv_a_proj_with_mqa", hidden, rank + rotary),
        norm=NormSpec(f"{name}.kv_a_layernorm", rank, _EPS),
        up=MatrixSpec(f"{name}.kv_b_proj", rank, heads * (plain + value)),
        output=MatrixSpec(f"{name}.o_proj", heads * value, hidden),
        heads=heads,
        rope=_rope(config, rotary, rotary + plain if rope_of_whole_head else rotary),
        scale=(plain + rotary) ** -0.5 * _sharpening(config) ** 2,
        bottleneck=bottleneck,
    )


def _rope(config: Config, rotary: int, whole: int) -> RopeSpec:
    rope = read_rope(config.with_defaults(partial_rotary_factor=rotary / whole), whole)
    if 2 * len(rope.frequencies) != rotary:
        raise config.wrong("partial_rotary_factor", f"{rotary / whole:g}, here and in the rope's own parameters")
    interleaved = config.flag("rope_interleave", "rope_interleave" not in config.values)  # null is false
    return replace(rope, pairs=rotary // 2, interleaved=interleaved)


def _sharpening(config: Config) -> float:
    """YaRN's factor for whole queries and keys, beside the one that the rotary tables hold."""
    scaling = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    if scaling.text("rope_type", scaling.text("type", "default")) == "default" or not scaling.values.get(
        "mscale_all_dim"
    ):
        return 1.0
    factor = scaling.number("factor") if config.rope.yarn == 1 else config.rope.yarn
    return 1 + 0.1 * scaling.number("mscale_all_dim") * math.log(max(factor, 1.0))
