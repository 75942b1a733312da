"""The folder of entries by itself: its limit, its privacy, and files that aren't its own."""

import hashlib
import os
import stat
import threading

import numpy as np
import pytest

from sennit.cache.folder import Folder

SIZE = 4000  # with its header, one block
BLOCK = 4096


def name(index):
    return hashlib.sha256(str(index).encode()).digest()


def data(index):
    return np.random.default_rng(index).integers(256, size=SIZE, dtype=np.uint8)


def write(parent, indices, limit=10 * BLOCK):
    with Folder.open(parent, limit) as folder:
        for index in indices:
            folder.write(name(index), data(index), 10**9 * (index + 1))


def readable(parent, indices):
    found, buffer = [], np.empty(SIZE, np.uint8)
    with Folder.open(parent, 1 << 30) as folder:
        for index in indices:
            if folder.read(name(index), buffer):
                assert (buffer == data(index)).all()
                found.append(index)
    return found


def own_part(parent):
    return parent / f"sennit-prefixes-{os.geteuid()}"


def test_the_least_recently_used_entries_go_first(tmp_path):
    write(tmp_path, range(10))
    with Folder.open(tmp_path, 10 * BLOCK) as folder:
        assert folder.refresh(name(0), SIZE, 10**12) and folder.refresh(name(9), SIZE, 1)
        assert not folder.refresh(name(10), SIZE, 10**12)
    write(tmp_path, [10])
    assert readable(tmp_path, range(11)) == [0, *range(3, 11)]


def test_writers_that_share_a_folder_share_its_limit(tmp_path):
    threads = [threading.Thread(target=write, args=(tmp_path, range(first, 90, 3))) for first in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert 9 <= len(readable(tmp_path, range(90))) == len(os.listdir(own_part(tmp_path))) - 1 <= 10


@pytest.mark.parametrize("ledger", [b"", b"\0" * 16, b"\1" + b"\0" * 15, b"\xff" * 16, b"text"])
def test_the_limit_holds_with_a_damaged_ledger(tmp_path, ledger):
    write(tmp_path, range(10))
    (own_part(tmp_path) / "ledger.sennit").write_bytes(ledger)
    write(tmp_path, [10])
    assert readable(tmp_path, range(11)) == list(range(2, 11))


def test_other_files_are_never_removed(tmp_path):
    write(tmp_path, [0])
    inner, spelling = own_part(tmp_path), f"{name(99).hex()}.sennit"
    (inner / "notes").mkdir()
    others = [tmp_path / "a.txt", tmp_path / spelling, inner / "b.sennit", inner / "notes" / spelling]
    for path in others:
        path.write_bytes(b"mine" * 20_000)
        os.utime(path, (0, 0))
    (inner / spelling).symlink_to(others[0])
    write(tmp_path, range(30))
    assert 29 in readable(tmp_path, [*range(30), 99])
    assert all(path.read_bytes() == b"mine" * 20_000 for path in (*others, inner / spelling))


def test_entries_are_private_whatever_the_umask(tmp_path):
    own_part(tmp_path).mkdir()
    own_part(tmp_path).chmod(0o777)
    before = os.umask(0)
    try:
        write(tmp_path, [0])
    finally:
        os.umask(before)
    assert stat.S_IMODE(own_part(tmp_path).stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in own_part(tmp_path).iterdir()} == {0o600}


def test_a_part_that_another_user_made_is_not_used(tmp_path, monkeypatch):
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.raises(PermissionError, match="another user"):
        write(tmp_path, [0])
    assert os.listdir(own_part(tmp_path)) == []


def test_a_filling_disk_lowers_the_limit(tmp_path, monkeypatch):
    def fake_disk(num_free):
        def status(_):
            num_used = len(os.listdir(own_part(tmp_path))) - 1
            return os.statvfs_result((BLOCK, BLOCK, 100, 0, num_free - num_used, 0, 0, 0, 0, 255))

        monkeypatch.setattr(os, "fstatvfs", status)

    fake_disk(15)  # of which five stay free
    write(tmp_path, range(11), limit=1 << 30)
    assert readable(tmp_path, range(11)) == list(range(2, 11))
    fake_disk(5)  # removing entries wouldn't help, so they stay
    with pytest.raises(OSError, match="nearly full"):
        write(tmp_path, [11], limit=1 << 30)
    assert readable(tmp_path, range(12)) == list(range(2, 11))
