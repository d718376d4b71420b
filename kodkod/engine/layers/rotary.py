"""The cosine and sine tables of rotary position encoding."""

import torch

from kodkod.kernels.ops.attention import KV_TILE, Rotary, all_terms
from kodkod.models.specs import RopeSpec
from kodkod.system.units import round_up


def rotary_tables(spec: RopeSpec, positions: int, device: torch.device) -> Rotary:
    # In float32, an angle at position 100,000 would be off by up to 0.004 radians.
    still, places = spec.pairs - len(spec.frequencies), torch.arange(positions, dtype=torch.float64)
    angles = torch.outer(places, torch.tensor(spec.frequencies + (0.0,) * still, dtype=torch.float64))
    magnitudes = torch.tensor([spec.magnitude] * len(spec.frequencies) + [1.0] * still, dtype=torch.float64)
    cos, sin = (turn(angles).mul_(magnitudes).float().to(device) for turn in (torch.cos, torch.sin))
    if spec.query_growth is None:
        return Rotary(cos, sin)
    strength, period = spec.query_growth
    return Rotary(cos, sin, (1 + strength * torch.log1p(places // period)).float().to(device))


def rotary_position_bytes(spec: RopeSpec, *, waves: bool) -> int:
    """The tables' bytes for each position. `waves` adds `Rotary.waves`, which Triton reads for quantized keys."""
    wave_bytes = 2 * 2 * all_terms(2 * spec.pairs) if waves else 0
    return 2 * 4 * spec.pairs + wave_bytes + (0 if spec.query_growth is None else 4)


def spare_positions(spec: RopeSpec) -> int:
    """The number of positions for which LongRoPE keeps a second table."""
    return 0 if spec.short is None else round_up(spec.short[0], KV_TILE)


class RotaryTables:
    """The rotary tables of one device. Layers with the same encoding share them.

    Graphs hold the tables' addresses. So where LongRoPE has two sets of frequencies, the first rows of a table are
    exchanged for the other set's between steps.
    """

    def __init__(self, positions: int, device: torch.device, max_seq_len: int) -> None:
        self._positions, self._device, self._max_seq_len = positions, device, max_seq_len
        self._made: dict[RopeSpec, Rotary] = {}
        self._spares: dict[RopeSpec, Rotary] = {}
        self._short = False

    def of(self, spec: RopeSpec) -> Rotary:
        if spec not in self._made:
            longest = spec.within(self._max_seq_len)
            self._made[spec] = rotary_tables(longest, self._positions, self._device)
            if longest.short is not None:
                rows = min(spare_positions(spec), self._positions)
                self._spares[spec] = rotary_tables(spec.within(0), rows, self._device)
        return self._made[spec]

    def select(self, *, short: bool) -> None:
        """Selects LongRoPE's short or long frequencies for the steps that are launched from here on."""
        if short == self._short:
            return
        self._short = short
        for spec, spare in self._spares.items():
            # Tables that a backend derived are swapped too. Look all up first, as the spare's may be derived now.
            tables = vars(self._made[spec]).items()
            for table, other in [(table, getattr(spare, name)) for name, table in tables if table is not None]:
                kept = table[: len(other)].clone()
                table[: len(other)] = other
                other.copy_(kept)
