"""The bitrates that each format has. Free of torch, so that they can be checked before a download."""

from kodkod.errors import KodkodError

TOLERANCE = 0.05  # bits per weight, by which a result may miss its target
MTP_BITS = 4  # as in ExLlamaV3

_LOWEST = {"exl2": 2, "exl3": 1}
_HEAD_BITS = {"exl2": (2, 3, 4, 5, 6, 8), "exl3": (1, 2, 3, 4, 5, 6, 7, 8)}


def check_target(name: str, bits: float, head_bits: int) -> None:
    if not _LOWEST[name] <= bits <= 8:
        raise KodkodError(
            f"{name.upper()} cannot have {bits:g} bits per weight. Ask for {_LOWEST[name]} to 8, such as 4.25."
        )
    if head_bits not in _HEAD_BITS[name]:
        choices = ", ".join(map(str, _HEAD_BITS[name]))
        raise KodkodError(f"The head cannot have {head_bits} bits in {name.upper()}. Use one of {choices}.")
