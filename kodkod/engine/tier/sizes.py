"""How much system memory the second tier may take. Arithmetic only."""

from dataclasses import dataclass

from kodkod.protocol.types import LoadOptions
from kodkod.system.units import GB, MB, size_text

_SHARE = 4  # of free memory, one part in so many is the default
_LARGEST_DEFAULT = 16 * GB
_MARGIN = GB


@dataclass(frozen=True)
class TierSizes:
    """Bytes, over all ranks. Snapshots have their own, since one can be as large as thousands of tokens of pages."""

    pages: int = 0
    snapshots: int = 0

    @property
    def total(self) -> int:
        return self.pages + self.snapshots

    def __str__(self) -> str:
        parts = [f"{size_text(size)} for {name}" for name, size in vars(self).items() if size]
        return f"a second tier in system memory of up to {' and '.join(parts)}"


def margin(free: int) -> int:
    """What the tier leaves to others, of the bytes that are `free` once the model is loaded."""
    return min(_MARGIN, max(free, 0) // _SHARE)


def wanted_sizes(options: LoadOptions, free: int, recurrent: bool) -> TierSizes:
    """What the settings ask for, where `free` bytes of system memory are left once the model is loaded."""
    default = min(max(free, 0) // _SHARE, _LARGEST_DEFAULT)
    size = default if options.sysmem_kv_cache is None else int(options.sysmem_kv_cache * MB)
    if not recurrent:
        return TierSizes(size)
    if options.sysmem_recurrent_cache is None:
        return TierSizes(size // 2, size // 2)
    return TierSizes(size, int(options.sysmem_recurrent_cache * MB))


def tier_sizes(options: LoadOptions, free: int, recurrent: bool) -> TierSizes:
    """The `wanted_sizes`, cut in proportion if they would not leave the `margin`."""
    wanted, room = wanted_sizes(options, free, recurrent), max(free, 0) - margin(free)
    if wanted.total <= room:
        return wanted
    return TierSizes(wanted.pages * room // wanted.total, wanted.snapshots * room // wanted.total)
