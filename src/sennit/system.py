"""The cores and memory that this process may really use."""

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
        limit = (_read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")).strip()
        if limit.isdecimal():
            usage = _read(folder / "memory.stat")
            limits.append(int(limit) - (_field(usage, "anon") or _field(usage, "total_rss") or 0))
    return max(min(limits), 0)
