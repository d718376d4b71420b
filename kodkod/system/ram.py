"""The system memory that this process can still take, within its container's limit."""

import os
from collections.abc import Iterator
from pathlib import Path

# For each cgroup version: where its tree is, the limit, the usage, and the statistics that count reclaimable cache.
_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file"))
_V1 = (
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def available_ram(root: Path = Path("/")) -> int:
    kilobytes = _table(root / "proc/meminfo").get("MemAvailable:")
    system = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if kilobytes is None else kilobytes * 1024
    return max(min([system, *_cgroup_free(root)]), 0)


def _cgroup_free(root: Path) -> Iterator[int]:
    """What is left under each limit, from this process's own group up to the root."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, own = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        tree, limit_file, usage_file, cache_keys = _V1 if controllers else _V2
        relative = Path(own.lstrip("/"))
        for group in (root / tree / part for part in (relative, *relative.parents)):
            limit, used = _text(group / limit_file).strip(), _text(group / usage_file).strip()
            if limit.isdigit() and used.isdigit():
                statistics = _table(group / "memory.stat")
                yield min(int(limit) - int(used) + sum(statistics.get(key, 0) for key in cache_keys), int(limit))


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _text(path: Path) -> str:
    """A file's text, or nothing where this system has no such file."""
    try:
        return path.read_text()
    except OSError:
        return ""
