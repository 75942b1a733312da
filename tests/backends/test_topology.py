"""Threads and weights on NUMA nodes, with a made-up sysfs."""

import os
import time

import numpy as np
import pytest

from sennit import _native
from sennit.backends.cpu.topology import Topology

PAGE = _native.HUGE_PAGE_BYTES


@pytest.fixture
def two_sockets(tmp_path):
    """Each core's second thread is numbered after all the first ones, and node 2 has only memory."""
    for node, cpus in {0: "0-3,8-11", 1: "4-7,12-15", 2: ""}.items():
        folder = tmp_path / f"sys/devices/system/node/node{node}"
        folder.mkdir(parents=True)
        (folder / "cpulist").write_text(cpus + "\n")
    return tmp_path


def test_threads_are_dealt_to_nodes_by_their_cpus(two_sockets):
    assert Topology.read(4, two_sockets, range(16)).thread_nodes == [0, 0, 1, 1]
    assert Topology.read(4, two_sockets, {0, 1, 2, 7}).places() == [[0, 1, 2]] * 3 + [[7]]


def test_threads_on_one_node_are_left_free(two_sockets, tmp_path):
    assert Topology.read(2, two_sockets, {4, 5, 12}).places() == [[], []]
    assert Topology.read(8, tmp_path / "no-sysfs", {0, 1, 2}).places() == [[], [], []]


def test_each_node_gets_the_part_of_a_matrix_that_its_threads_read(two_sockets, monkeypatch):
    topology = Topology.read(4, two_sockets, {0, 1, 2, 7})
    assert list(topology.node_ranges(8 * PAGE + 64, 4 * PAGE)) == [
        (0, 8 * PAGE, 11 * PAGE),
        (1, 11 * PAGE, 12 * PAGE),
    ]
    asked = []
    monkeypatch.setattr(_native, "prefer_nodes", lambda _start, size, nodes: asked.append((size, nodes)))
    matrix = np.empty(4 * PAGE, np.uint8)
    topology.place(matrix, has_experts=False)
    topology.place(matrix, has_experts=True)
    assert asked == [(3 * PAGE, [0]), (PAGE, [1]), (3 * PAGE, [0, 1]), (PAGE, [0, 1])]


def test_helpers_keep_to_their_place_and_the_caller_gets_its_own_back():
    allowed = os.sched_getaffinity(0)
    before = set(os.listdir("/proc/self/task"))
    pool = _native.ThreadPool(2, [[min(allowed)], [max(allowed)]])
    [helper] = set(os.listdir("/proc/self/task")) - before
    _native.Plan(_native.select_kernels(), 0).run(pool, _native.Batch())
    assert os.sched_getaffinity(0) == allowed
    deadline = time.monotonic() + 10
    while os.sched_getaffinity(int(helper)) != {max(allowed)} and time.monotonic() < deadline:
        time.sleep(0.001)
    assert os.sched_getaffinity(int(helper)) == {max(allowed)}
