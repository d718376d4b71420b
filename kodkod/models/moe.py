"""A mixture of experts in place of a block's MLP."""

from kodkod.models.decoder import Decoder
from kodkod.models.specs import Fused, MatrixSpec, MlpSpec, MoeSpec


def read_moe(
    parts: Decoder,
    layer: int,
    width_key: str,
    *,
    normalised: bool,
    part: str = "mlp",
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> MoeSpec:
    config, hidden, name = parts.config, parts.hidden, parts.name(layer, part)
    total = config.count("num_local_experts" if config.has("num_local_experts") else "num_experts")
    active, inner = config.count("num_experts_per_tok"), config.count(width_key)
    if active > total:
        raise config.wrong("num_experts_per_tok", f"at most the number of experts ({total})")
    if parts.activation != "silu":
        raise config.wrong("hidden_act", "silu in a mixture of experts")
    entries, exits = f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"

    def expert(index: int) -> MlpSpec:
        gate, up, down = (f"{name}.experts.{index}.{matrix}" for matrix in matrices)
        return MlpSpec(
            MatrixSpec(gate, hidden, inner, Fused(entries, 0, index)),
            MatrixSpec(up, hidden, inner, Fused(entries, inner, index)),
            MatrixSpec(down, inner, hidden, Fused(exits, 0, index)),
        )

    return MoeSpec(MatrixSpec(f"{name}.gate", hidden, total), tuple(map(expert, range(total))), active, normalised)
