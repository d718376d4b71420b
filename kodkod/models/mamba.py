"""Mamba-2 (arXiv 2405.21060), which keeps a state of fixed size in place of keys and values."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from kodkod.models.config import LARGEST, Config, is_number
from kodkod.models.decoder import Decoder
from kodkod.models.specs import MatrixSpec, NormSpec, Shapes


@dataclass(frozen=True)
class MambaSpec:
    name: str
    entry: MatrixSpec  # the gates, x, each group's B, each group's C, and a step for each head
    output: MatrixSpec
    norm: NormSpec  # as wide as all heads, but each group has its own mean square
    heads: int
    groups: int
    state_dim: int
    taps: int  # of the causal convolution over x, B and C
    biased: bool  # the convolution is
    step_limits: tuple[float, float]
    cache: ClassVar[Literal["state"]] = "state"
    window: ClassVar[None] = None

    @property
    def width(self) -> int:
        return self.norm.width

    @property
    def channels(self) -> int:
        return self.width + 2 * self.groups * self.state_dim

    @property
    def matrices(self) -> tuple[MatrixSpec, ...]:
        return self.entry, self.output

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        return (self.norm,)

    @property
    def plain(self) -> Shapes:
        shapes: dict[str, tuple[int, ...]] = {"conv1d.weight": (self.channels, 1, self.taps)}
        shapes |= dict.fromkeys(("A_log", "dt_bias", "D"), (self.heads,))
        shapes |= {"conv1d.bias": (self.channels,)} if self.biased else {}
        return {f"{self.name}.{part}": shape for part, shape in shapes.items()}


class MambaKeys(NamedTuple):
    """What a family's config calls each setting."""

    heads: str
    head_dim: str
    groups: str
    state_dim: str
    taps: str
    biased: str


def read_mamba(parts: Decoder, name: str, keys: MambaKeys) -> MambaSpec:
    config = parts.config
    heads, head_dim, groups, state_dim = map(config.count, keys[:4])
    if heads % groups:
        raise config.wrong(keys.groups, f"a divisor of {keys.heads} ({heads})")
    width = heads * head_dim
    return MambaSpec(
        name=name,
        entry=MatrixSpec(f"{name}.in_proj", parts.hidden, 2 * (width + groups * state_dim) + heads),
        output=MatrixSpec(f"{name}.out_proj", width, parts.hidden),
        norm=parts.norm(f"{name}.norm", width),
        heads=heads,
        groups=groups,
        state_dim=state_dim,
        taps=config.count(keys.taps, 4, minimum=2),
        biased=config.flag(keys.biased, True),
        step_limits=_step_limits(config),
    )


def _step_limits(config: Config) -> tuple[float, float]:
    """transformers writes infinity as an object, and used to write it bare."""
    key = "mamba_dt_limit" if config.has("mamba_dt_limit") else "time_step_limit"
    limits = config.values[key] if config.has(key) else [0, LARGEST]
    if isinstance(limits, list | tuple) and len(limits) == 2:
        least, most = (LARGEST if x in (float("inf"), {"__float__": "Infinity"}) else x for x in limits)
        if is_number(least) and is_number(most) and 0 <= least < min(most, LARGEST):
            return float(least), float(min(most, LARGEST))
    raise config.wrong(key, "two numbers in rising order, from 0 up")
