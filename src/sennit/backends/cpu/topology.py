"""Which CPUs the threads run on, and on which NUMA nodes their weights lie."""

import itertools
import os
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sennit import _native
from sennit.program.formats import Array


def _parse_cpus(text: str) -> set[int]:
    """From the kernel's form, such as 0-7,16-23."""
    runs = (run.partition("-") for run in text.replace(",", " ").split())
    return {cpu for first, _, last in runs for cpu in range(int(first), int(last or first) + 1)}


@dataclass(frozen=True)
class Topology:
    """Threads are numbered node by node, and so are the shares of a matrix that they multiply by."""

    cpus: dict[int, list[int]]  # by node: those that the process may use
    thread_nodes: list[int]  # by thread

    @classmethod
    def read(cls, threads: int, root: Path = Path("/"), allowed: Collection[int] | None = None) -> Self:
        """Threads beyond the number of CPUs would only take turns with the others, so they get no place."""
        if allowed is None:
            allowed = (
                os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
            )
        nodes = {
            int(path.parent.name.removeprefix("node")): sorted(
                _parse_cpus(path.read_text()).intersection(allowed)
            )
            for path in root.glob("sys/devices/system/node/node*/cpulist")
        }
        cpus = {node: nodes[node] for node in sorted(nodes) if nodes[node]} or {0: list(allowed)}
        cpu_nodes = [node for node, each in cpus.items() for _ in each]
        count = min(threads, len(cpu_nodes))
        return cls(cpus, [cpu_nodes[thread * len(cpu_nodes) // count] for thread in range(count)])

    @property
    def is_spread(self) -> bool:
        return self.thread_nodes[0] != self.thread_nodes[-1]

    def places(self) -> list[list[int]]:
        """For each thread, the CPUs that it keeps to. On one node, it is free."""
        return [self.cpus[node] if self.is_spread else [] for node in self.thread_nodes]

    def node_ranges(self, address: int, num_bytes: int) -> Iterator[tuple[int, int, int]]:
        """Each node, and the start and end of its threads' part of a matrix. They meet at huge pages' edges."""
        counts, page = Counter(self.thread_nodes), _native.HUGE_PAGE_BYTES
        shares = itertools.accumulate(counts.values(), initial=0)
        edges = [
            (address + num_bytes * share // len(self.thread_nodes) + page // 2) // page * page
            for share in shares
        ]
        for node, (start, end) in zip(counts, itertools.pairwise(edges), strict=True):
            if start < end:
                yield node, start, end

    def place(self, matrix: Array, *, has_experts: bool) -> None:
        """Ask for untouched bytes to lie near their readers. Any thread may read any expert, so those alternate."""
        if not self.is_spread:
            return
        for node, start, end in self.node_ranges(matrix.ctypes.data, matrix.nbytes):
            _native.prefer_nodes(
                start, end - start, sorted(set(self.thread_nodes)) if has_experts else [node]
            )
