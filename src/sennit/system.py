"""The cores and memory that this process may really use."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _field(text: str, name: str) -> int | None:
    match = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else None


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, in either version of cgroups. Each may set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def default_threads(root: Path = Path("/")) -> int:
    """The least of the physical cores that affinity allows and the cgroup's quota."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = root / "sys/devices/system/cpu"
    limits = [len({_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})]
    for folder in _cgroup_folders(root, "cpu"):
        quota = (
            _read(folder / "cpu.max")
            or f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        )
        if match := re.fullmatch(r"(\d+)\s+([1-9]\d*)\s*", quota):
            limits.append(int(match[1]) // int(match[2]))
    return max(min(limits), 1)


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be committed, counting the file cache as free."""
    kibibytes = _field(_read(root / "proc/meminfo"), "MemAvailable")
    limits = [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if kibibytes is None else kibibytes * 1024
    ]
    for folder in _cgroup_folders(root, "memory"):
        usage = _read(folder / "memory.stat")
        # Shared memory is listed as file cache, but can't be dropped. The totals are version 1's.
        names = ("total_rss", "total_shmem") if "total_rss" in usage else ("anon", "shmem")
        used = sum(_field(usage, name) or 0 for name in names)
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (limit := _read(folder / name).strip()).isdecimal():
                limits.append(int(limit) - used)
    return max(min(limits), 0)


@functools.cache
def huge_page_bytes(root: Path = Path("/")) -> int:
    """The size of a transparent huge page, or 0 if there are none."""
    return int(_read(root / "sys/kernel/mm/transparent_hugepage/hpage_pmd_size") or 0)
