"""A folder of checksummed entries under a limit on size, which any number of a user's processes may share.

An entry is a file: `_MAGIC`, the CRC-32 of its name and its data, and the data. Those with the oldest times of
modification go first. A writer locks the ledger, which counts the entries' bytes, and renames a whole file into
place. Readers take no lock. Nothing is synced, since the checksum finds what a power cut has spoiled.
"""

import errno
import fcntl
import os
import re
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Self

from sennit.errors import InvalidArgumentError
from sennit.program.formats import Array

FORMAT_VERSION = 1
_MAGIC = b"sennitkv" + FORMAT_VERSION.to_bytes(4, "little")
_HEADER_BYTES = len(_MAGIC) + 4
# No file with another name is ever changed or removed. Every version's entries count toward the limit.
_ENTRY = re.compile(r"[0-9a-f]{64}\.sennit")
_LEDGER, _PARTIAL = "ledger.sennit", "partial.sennit"
_BLOCK_BYTES = 4096
# A full folder is cut to this share of its limit, so that it isn't listed again for a while.
_SHARE_KEPT = 0.9
# The entries leave a twentieth of the disk free, or this much if that is less.
_SPARE_BYTES = 1 << 30


def prepare_folder(parent: str) -> None:
    """Create the folder that the user named. A wrong path is refused, and a full disk is not."""
    try:
        os.makedirs(parent, 0o700, exist_ok=True)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            cause = "it is a file" if error.errno == errno.EEXIST else error.strerror
            raise InvalidArgumentError(
                f"prefix_cache_dir is {parent!r}, which can't be made a folder ({cause}); choose another",
                "prefix_cache_dir",
            ) from None


def _header(name: str, data: Array) -> bytes:
    return _MAGIC + zlib.crc32(data.data, zlib.crc32(name.encode())).to_bytes(4, "little")


def _file_name(digest: bytes) -> str:
    return f"{digest.hex()}.sennit"


def _whole_blocks(num_bytes: int) -> int:
    return -(-num_bytes // _BLOCK_BYTES) * _BLOCK_BYTES


class Folder:
    """The user's own part of a cache folder, open for one thread. Entries are named by SHA-256 digests."""

    def __init__(self, descriptor: int, limit_bytes: int) -> None:
        self._descriptor, self._limit_bytes = descriptor, limit_bytes

    @classmethod
    @contextmanager
    def open(cls, parent: str, limit_bytes: int) -> Iterator[Self]:
        """It is made again if it has gone. Whoever could write in it could change replies, so it is private."""
        path = Path(parent, f"sennit-prefixes-{os.geteuid()}")
        path.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            status = os.fstat(descriptor)
            if status.st_uid != os.geteuid():
                raise PermissionError(errno.EPERM, f"{path.name} belongs to another user")
            if status.st_mode & 0o077:
                os.fchmod(descriptor, 0o700)
            yield cls(descriptor, limit_bytes)
        finally:
            os.close(descriptor)

    def has(self, digest: bytes, num_bytes: int, used_since_ns: int = 0) -> bool:
        return (status := self._status(digest, num_bytes)) is not None and status.st_mtime_ns >= used_since_ns

    def refresh(self, digest: bytes, num_bytes: int, time_ns: int) -> bool:
        """Mark an entry as used at that time, unless it was used later. False if there is none."""
        if (status := self._status(digest, num_bytes)) is not None and status.st_mtime_ns < time_ns:
            with suppress(FileNotFoundError):
                os.utime(_file_name(digest), ns=(time_ns, time_ns), dir_fd=self._descriptor)
        return status is not None

    def read(self, digest: bytes, data: Array) -> bool:
        """Fill `data`. False if the entry is absent or damaged; it is then removed, to be written again."""
        if not self.has(digest, data.nbytes):
            return False
        name = _file_name(digest)
        with suppress(OSError), self._file(name, os.O_RDONLY, "rb") as file:
            header = file.read(_HEADER_BYTES)
            if file.readinto(data.data) == data.nbytes and header == _header(name, data):  # type: ignore[attr-defined]
                return True
        with suppress(OSError):
            self._remove(name)
        return False

    def write(self, digest: bytes, data: Array, time_ns: int) -> None:
        name = _file_name(digest)
        header = _header(name, data)
        with self._room_for(_whole_blocks(_HEADER_BYTES + data.nbytes)):
            try:
                with self._file(_PARTIAL, os.O_WRONLY | os.O_CREAT | os.O_EXCL, "wb") as file:
                    file.write(header)
                    file.write(data.data)
                os.utime(_PARTIAL, ns=(time_ns, time_ns), dir_fd=self._descriptor)
                os.replace(_PARTIAL, name, src_dir_fd=self._descriptor, dst_dir_fd=self._descriptor)
            except OSError:
                self._remove(_PARTIAL)
                raise

    def tidy(self) -> None:
        """Count the entries afresh, and bring them under the limit."""
        with self._room_for(0, recount=True):
            pass

    @contextmanager
    def _room_for(self, num_bytes: int, *, recount: bool = False) -> Iterator[None]:
        """Locks the ledger, and charges it first: after a kill it is too high, which only brings on a recount."""
        if num_bytes > self._limit_bytes:
            raise OSError(errno.EFBIG, f"an entry of {num_bytes} bytes exceeds prefix_cache_disk")
        with self._file(_LEDGER, os.O_RDWR | os.O_CREAT, "wb") as file:
            ledger = file.fileno()
            fcntl.flock(ledger, fcntl.LOCK_EX)
            try:
                self._remove(_PARTIAL)  # its writer would hold the lock if it were alive
                record = os.pread(ledger, 16, 0)  # the count twice, so that damage shows
                used = int.from_bytes(record[:8], "little")
                is_sound = len(record) == 16 and record[:8] == record[8:] and used > 0
                if recount or not is_sound or used + num_bytes > self._room(used):
                    used = self._evict(num_bytes)
                os.pwrite(ledger, 2 * (used + num_bytes).to_bytes(8, "little"), 0)
                yield
            finally:
                fcntl.flock(ledger, fcntl.LOCK_UN)  # closing wouldn't, if the process has forked meanwhile

    def _room(self, used: int) -> int:
        """The most that the entries may take."""
        disk = os.fstatvfs(self._descriptor)
        if not disk.f_blocks:  # it doesn't say
            return self._limit_bytes
        spare = min(disk.f_blocks * disk.f_frsize // 20, _SPARE_BYTES)
        return min(self._limit_bytes, used + disk.f_bavail * disk.f_frsize - spare)

    def _evict(self, needed: int) -> int:
        """Remove the oldest entries if `needed` more bytes don't fit. Returns the bytes that stay."""
        entries = []
        for name in filter(_ENTRY.fullmatch, os.listdir(self._descriptor)):
            with suppress(FileNotFoundError):
                status = os.lstat(name, dir_fd=self._descriptor)
                if stat.S_ISREG(status.st_mode):
                    entries.append((status.st_mtime_ns, _whole_blocks(status.st_size), name))
        used = sum(size for _, size, _ in entries)
        room = self._room(used)
        if needed > room:
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        if used + needed > room:
            entries.sort(reverse=True)
            while entries and used + needed > room * _SHARE_KEPT:
                _, size, name = entries.pop()
                self._remove(name)
                used -= size
        return used

    def _status(self, digest: bytes, num_bytes: int) -> os.stat_result | None:
        try:
            status = os.lstat(_file_name(digest), dir_fd=self._descriptor)
        except FileNotFoundError:
            return None
        is_ours = stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()
        return status if is_ours and status.st_size == _HEADER_BYTES + num_bytes else None

    def _file(self, name: str, flags: int, mode: str) -> BinaryIO:
        descriptor = os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self._descriptor)
        return open(descriptor, mode)  # type: ignore[return-value]

    def _remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._descriptor)
