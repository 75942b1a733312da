"""Tells builds apart where a version string can't: two with one fingerprint compute the same bits."""

import functools
import hashlib
from pathlib import Path

from sennit.backends.cpu.backend import KERNELS_FINGERPRINT

# These can't change a result. Whatever isn't listed counts, so a change is at worst reported in vain.
_LEFT_OUT = ("bench", "cli", "version.py")


@functools.cache
def build_fingerprint() -> str:
    """A digest of the kernels' sources and compiler options, and of the Python that chooses their inputs."""
    digest, package = hashlib.sha256(KERNELS_FINGERPRINT.encode()), Path(__file__).parent
    for path in sorted(package.rglob("*.py")):
        name = path.relative_to(package)
        if name.parts[0] not in _LEFT_OUT:
            digest.update(name.as_posix().encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]
