"""A mixture of experts in place of a block's MLP."""

from dataclasses import replace

from kodkod.models.config import Config
from kodkod.models.decoder import Decoder
from kodkod.models.specs import Fused, MatrixSpec, MlpSpec, MoeSpec

_TOTAL_KEYS = "num_local_experts", "n_routed_experts", "num_experts"
_MATRICES = "gate_proj", "up_proj", "down_proj"


def read_moe(
    parts: Decoder,
    layer: int,
    width_key: str,
    *,
    normalised: bool,
    part: str = "mlp",
    matrices: tuple[str, ...] = _MATRICES,
    latent: int | None = None,
    active_key: str = "num_experts_per_tok",
    stacks: tuple[str, str] | None = None,
) -> MoeSpec:
    """Experts with softmax routing, under `part` of a layer or, if that is empty, the layer itself. They have no gate
    if only two `matrices` are named. `latent` is their inputs' width, if that is not the model's. `stacks` names
    the two tensors that may hold all experts, if transformers' usual names do not."""
    config, outer, name = parts.config, latent or parts.hidden, parts.name(layer, part).removesuffix(".")
    given = [key for key in _TOTAL_KEYS if config.has(key)] or [key for key in _TOTAL_KEYS if key in config.defaults]
    total = config.count(given[0] if given else "num_experts")
    active, inner = config.count(active_key), config.count(width_key)
    if active > total:
        raise config.wrong(active_key, f"at most the number of experts ({total})")
    gated = len(matrices) == 3
    entries, exits = f"{name}.experts.{'gate_up_proj' if gated else 'up_proj'}", f"{name}.experts.down_proj"
    entries, exits = stacks or (entries, exits)

    def expert(index: int) -> MlpSpec:
        *first, last = (f"{name}.experts.{index}.{matrix}" for matrix in matrices)
        entry = [MatrixSpec(each, outer, inner, Fused(entries, at * inner, index)) for at, each in enumerate(first)]
        down = MatrixSpec(last, inner, outer, Fused(exits, 0, index))
        return MlpSpec(entry[0] if gated else None, entry[-1], down, parts.activation)

    router = MatrixSpec(f"{name}.gate", parts.hidden, total)
    return MoeSpec(router, tuple(map(expert, range(total))), active, normalised)


def read_grouped_moe(
    parts: Decoder,
    layer: int,
    *,
    sigmoid: bool = True,
    part: str = "mlp",
    matrices: tuple[str, ...] = _MATRICES,
    latent: int | None = None,
    shared_width: int | None = None,
) -> MoeSpec:
    """Experts as DeepSeek-V3 has them: chosen among the best groups, scaled, and beside an ungated shared one. With
    `sigmoid` they have a choice bias, and scores in FP32."""
    config = parts.config
    normalised = config.flag("norm_topk_prob", True)
    moe = read_moe(
        parts, layer, "moe_intermediate_size", normalised=normalised, part=part, matrices=matrices, latent=latent
    )
    if shared_width is None:
        shared_width = moe.experts[0].up.out_features * config.count("n_shared_experts", 1, minimum=0)
    *first, last = (parts.name(layer, f"{part}.shared_experts.{matrix}") for matrix in matrices)
    entry = [MatrixSpec(each, parts.hidden, shared_width) for each in first]
    down = MatrixSpec(last, shared_width, parts.hidden)
    return replace(
        moe,
        shared=MlpSpec(entry[0] if entry[1:] else None, entry[-1], down, parts.activation) if shared_width else None,
        sigmoid=sigmoid,
        choice_bias=f"{moe.router.name}.e_score_correction_bias" if sigmoid else None,
        groups=_groups(config, len(moe.experts), moe.active),
        factor=config.number("routed_scaling_factor", 1.0),
        fp32_scores=sigmoid,
    )


def _groups(config: Config, total: int, active: int) -> tuple[int, int]:
    groups, kept = config.count("n_group", 1), config.count("topk_group", 1)
    if groups > 1 and (total % groups or total < 2 * groups):
        raise config.wrong("n_group", f"a divisor of the number of experts ({total}) that leaves two in a group")
    if kept > groups or kept * (total // groups) < active:
        raise config.wrong("topk_group", f"at most n_group ({groups}), and enough groups for {active} experts")
    return (1, 1) if kept == groups else (groups, kept)
