"""The models of card, and the ones that this process has."""

import os
from dataclasses import dataclass, replace

MB = 1 << 20
CONTEXT_BYTES = 512 * MB  # a guess at what the driver and a context take
MOST_CARDS = 8  # as in backend.cpp


@dataclass(frozen=True)
class Card:
    """Has the field names of torch's device properties."""

    name: str
    major: int
    minor: int
    multi_processor_count: int
    total_memory: int
    L2_cache_size: int
    shared_memory_per_block_optin: int

    @property
    def capability(self) -> int:
        return 10 * self.major + self.minor


# The names are not the real ones, so that no report or tuning file can pass for a real card's.
MODELS = {
    "2080ti": Card("Virtual RTX 2080 Ti", 7, 5, 68, 11264 * MB, 5632 << 10, 64 << 10),
    "a100": Card("Virtual A100", 8, 0, 108, 40960 * MB, 40 * MB, 163 << 10),
    "3090": Card("Virtual RTX 3090", 8, 6, 82, 24576 * MB, 6 * MB, 99 << 10),
    "4090": Card("Virtual RTX 4090", 8, 9, 128, 24564 * MB, 72 * MB, 99 << 10),
    "h100": Card("Virtual H100", 9, 0, 132, 81559 * MB, 50 * MB, 227 << 10),
    "5090": Card("Virtual RTX 5090", 12, 0, 170, 32607 * MB, 96 * MB, 99 << 10),
    "tiny": Card("Virtual card with one multiprocessor", 8, 6, 1, 4096 * MB, MB // 16, 99 << 10),
}

HOLLOW = os.environ.get("VIRTUAL_GPU_HOLLOW") == "1"
CARDS: list[Card] = []
"""By CUDA's index. `cuda.machine.plug` fills it."""


def parse_cards(text: str) -> list[Card]:
    """Takes the cards in the order of their slots, such as `3090,4090:8192`. A size is in MB."""
    cards = []
    for entry in text.split(","):
        name, colon, megabytes = entry.strip().lower().partition(":")
        if name not in MODELS:
            raise ValueError(f"There is no virtual card '{name}'. Choose from {', '.join(MODELS)}.")
        if colon and not (megabytes.isdecimal() and int(megabytes) * MB > CONTEXT_BYTES):
            raise ValueError(f"The size in '{entry}' must be in MB, and above the context's {CONTEXT_BYTES // MB}.")
        cards.append(replace(MODELS[name], total_memory=int(megabytes) * MB) if colon else MODELS[name])
    if len(cards) > MOST_CARDS:
        raise ValueError(f"The virtual machine takes at most {MOST_CARDS} cards.")
    return cards


def as_cuda_numbers_them(cards: list[Card]) -> list[Card]:
    """The driver puts the fastest card first unless told otherwise, and stops at the first index that it lacks."""
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        cards = sorted(cards, key=lambda card: -card.multi_processor_count)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return cards
    chosen = []
    for entry in visible.split(","):
        if not entry.strip().isdecimal() or int(entry) >= len(cards):
            break
        chosen.append(cards[int(entry)])
    return chosen
