"""Gives freed memory back to the system, so that the peaks of different requests don't add up.

glibc keeps an arena for each thread, and after one large block is freed it keeps blocks of up to 32 MiB too.
With another C library, this does nothing.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from malloc.h
_LARGE_BYTES = 1 << 20

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def configure() -> None:
    """For the whole process: new threads share arenas, and a large block is unmapped when it is freed."""
    if _glibc is not None:
        _glibc.mallopt(_M_ARENA_MAX, 1)
        _glibc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        _glibc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BYTES)


def trim() -> None:
    """Releases the free pages that lie between blocks in use."""
    if _glibc is not None:
        _glibc.malloc_trim(ctypes.c_size_t(0))
