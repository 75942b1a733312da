"""What a cached entry may be used for."""

import hashlib
import json
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Provenance:
    """All that decides a token's bits, apart from the tokens before it."""

    weights: str  # equal only for the same config and the same weights
    options: tuple[tuple[str, str | int | None], ...]  # the number formats, and others that decide bits
    backend: str  # the instruction set or the device
    build: str  # its fingerprint


@dataclass(frozen=True)
class CacheKey:
    """Two sequences share cached state only if their keys are equal. It holds plain values, so it can be stored."""

    provenance: Provenance
    salt: str | None = None  # the tenant's
    last_tap: int | None = None  # if the layers after this tap's track are skipped, and so cache nothing
    request_id: str | None = None  # if only the samples of one request may share

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()
