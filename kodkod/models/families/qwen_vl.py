"""The text of the Qwen VL models. A text token has one position on all three axes of M-RoPE, which is then plain
rope, so they are Qwen2 and Qwen3 with other defaults."""

from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.families.qwen import qwen2, qwen3, qwen3_moe
from kodkod.models.specs import Architecture, BlockSpec, MatrixSpec, MlpSpec, MoeSpec

_QWEN3_VL = {"max_position_embeddings": 128000, "rope_theta": 5e5}


def qwen2_vl(config: Config, family: str = "Qwen2-VL") -> Architecture:
    config = config.with_defaults(rms_norm_eps=1e-5, rope_theta=1e6, num_key_value_heads=8, max_window_layers=80)
    return replace(qwen2(_without_mrope(config)), family=family)


def qwen2_5_vl(config: Config) -> Architecture:
    return qwen2_vl(config, "Qwen2.5-VL")


def qwen3_vl(config: Config) -> Architecture:
    config = _without_mrope(config).with_defaults(**_QWEN3_VL).varied(use_sliding_window=False)
    return replace(qwen3(config), family="Qwen3-VL")


def qwen3_vl_moe(config: Config) -> Architecture:
    config = _without_mrope(config).with_defaults(
        **_QWEN3_VL, num_experts=60, num_experts_per_tok=4, moe_intermediate_size=1408
    )
    model = qwen3_moe(config.varied(use_sliding_window=False, norm_topk_prob=True))
    return replace(model, family="Qwen3-VL-MoE", blocks=tuple(map(_transposed, model.blocks)))


def _without_mrope(config: Config) -> Config:
    """The first configs give "mrope" as the type of their rope."""
    for key in filter(config.has, ("rope_scaling", "rope_parameters")):
        rope = config.section(key)
        if rope.text("rope_type", rope.text("type", "")) == "mrope":
            config = config.varied(**{key: {**rope.values, "rope_type": "default"}})
    return config


def _transposed(block: BlockSpec) -> BlockSpec:
    """As published, experts are stacked as [experts, inputs, outputs]."""

    def turned(matrix: MatrixSpec) -> MatrixSpec:
        return replace(matrix, fused=matrix.fused and replace(matrix.fused, transposed=True))

    def expert(mlp: MlpSpec) -> MlpSpec:
        return replace(mlp, gate=mlp.gate and turned(mlp.gate), up=turned(mlp.up), down=turned(mlp.down))

    if not isinstance(block.mlp, MoeSpec):
        return block
    return replace(block, mlp=replace(block.mlp, experts=tuple(map(expert, block.mlp.experts))))
