"""How much more memory this process may take, and how glibc keeps what it frees."""

import ctypes
import platform
from contextlib import suppress
from pathlib import Path

import psutil

# In each version of Linux's control groups: where they lie, and the names of a limit, its use and the page cache.
_VERSIONS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}


def available() -> int:
    """In bytes. A container or a SLURM job may have far less than its machine."""
    amounts = [psutil.virtual_memory().available]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller in _VERSIONS:
                root, *names = _VERSIONS[controller]
                for each in (Path(group), *Path(group).parents):
                    with suppress(OSError, ValueError, KeyError):  # it has no limit
                        amounts.append(_left_in(Path(f"{root}{each}"), *names))
    return min(amounts)


def _left_in(group: Path, limit: str, usage: str, cache: str) -> int:
    counters = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return int((group / limit).read_text()) - int((group / usage).read_text()) + int(counters[cache])


def keep_freed() -> None:
    """glibc may return a step's activations to the system and fault them in again: 40 % of a CPU step.

    Call it before threads start. Each would get a heap of its own, and a turn could not use what another has freed.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, most_heaps = -1, -3, -8  # from malloc.h
        for option, value in ((trim_threshold, 512 << 20), (mmap_threshold, 32 << 20), (most_heaps, 1)):
            ctypes.CDLL(None).mallopt(option, value)
