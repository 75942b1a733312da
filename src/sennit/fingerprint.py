"""Tells builds apart where a version string can't: two with one fingerprint compute the same bits."""

import functools
import hashlib
import importlib.util
import platform
from pathlib import Path

import numpy as np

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


@functools.cache
def installation_fingerprint() -> str:
    """What a build's fingerprint leaves out: the compiled kernels, and the libraries that compute constants."""
    spec = importlib.util.find_spec("sennit._native")
    assert spec is not None and spec.origin is not None
    with open(spec.origin, "rb") as file:
        kernels = hashlib.file_digest(file, "sha256").hexdigest()
    return f"{kernels} {np.__version__} {'-'.join(platform.libc_ver())}"
