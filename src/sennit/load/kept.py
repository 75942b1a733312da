"""Keeps the weights of a large model that is quantized at load, so that its next start skips the search.

An entry is a folder of shards in the saved format, which appears whole and is checked at each use. Whatever goes
wrong with one costs only time: the model is then quantized as if there were no cache.
"""

import hashlib
import logging
import os
import re
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sennit.checkpoint import Checkpoint, Config, TensorSource
from sennit.checkpoint.files import cache_folder
from sennit.checkpoint.quantized import FORMAT_VERSION, SavedQuantization, list_quantized
from sennit.errors import SennitError
from sennit.fingerprint import build_fingerprint
from sennit.load.blueprint import Blueprint
from sennit.load.loader import prepare
from sennit.load.merging import weights_identity
from sennit.load.progress import show_progress
from sennit.models.decoder import HEAD
from sennit.options import EngineOptions

MIN_WEIGHTS = 500_000_000  # a smaller model is quantized in a few seconds
_ENTRIES_PER_MODEL = 3
_ABANDONED_SECONDS = 24 * 3600

_log = logging.getLogger("sennit")


@dataclass(frozen=True)
class KeptWeights:
    """The place of one model's weights, as quantized by this build with these options."""

    folder: Path
    saved: SavedQuantization
    shapes: Mapping[str, tuple[int, ...]]
    num_bytes: int

    @classmethod
    def of(cls, checkpoint: Checkpoint, blueprint: Blueprint) -> Self | None:
        options, weights = blueprint.options, blueprint.weights
        if options.quantization is None or weights.num_parameters <= MIN_WEIGHTS:
            return None
        # Calibration runs the model, so all that decides a token's bits may decide a code.
        key = (
            FORMAT_VERSION,
            weights_identity(checkpoint, options),
            options.deciding(),
            weights.backend.name,
            build_fingerprint(),
        )
        label = re.sub(r"[^\w.-]+", "-", os.path.basename(checkpoint.name.rstrip("/")), flags=re.ASCII)[-60:]
        model = f"{label.strip('.-') or 'model'}-{_digest(checkpoint.files()[:1])[:8]}"
        folder = cache_folder() / "quantized" / model / f"{options.quantization}-{_digest(key)}"
        saved = SavedQuantization(options.quantization, weights.precision.weights.name)
        return cls(folder, saved, weights.shapes, weights.num_bytes)

    def config(self, original: Config) -> Config:
        untied = {"tie_word_embeddings": False} if HEAD in self.shapes else {}  # an adapter may part the two
        return Config({**original.raw, **untied, "quantization_config": self.saved.as_section()})

    def read(self) -> dict[str, TensorSource] | None:
        """None if the entry is absent or damaged."""
        if not os.path.isdir(self.folder):
            return None
        with suppress(SennitError, OSError), show_progress("Checking"):
            tensors = list_quantized(self.folder, self.saved.quantization)
            if {name: source.shape for name, source in tensors.items()} == self.shapes:
                with suppress(OSError):
                    os.utime(self.folder)  # marks it as used
                return tensors
        shutil.rmtree(self.folder, ignore_errors=True)
        return None

    def write(self, config: Config, stored: Mapping[str, TensorSource], options: EngineOptions) -> None:
        """Quantize the model into the entry, or say why it isn't kept."""
        from sennit.load.saving import PARTIAL_PREFIX, staged, write_quantized

        blueprint, parent = prepare(config, stored, options), self.folder.parent
        try:
            parent.mkdir(parents=True, exist_ok=True)
            _prune(parent, PARTIAL_PREFIX)
            if shutil.disk_usage(parent).free < 2 * self.num_bytes:  # a cache shouldn't fill the disk
                raise OSError("there is too little room")
            with staged(self.folder) as folder, show_progress("Quantizing") as on_progress:
                write_quantized(blueprint, folder, on_progress)
        except (SennitError, OSError) as error:
            if not os.path.isdir(self.folder):  # else another process was first
                cause = error.__cause__ or error
                _log.warning(
                    "Can't keep the quantized weights in %s (%s), so the next start quantizes them again.",
                    parent,
                    str(getattr(cause, "strerror", None) or cause).rstrip("."),
                )
        else:
            _log.warning(
                "Kept the quantized weights in %s for the next start. "
                "To turn this off, pass --no-keep-quantized or keep_quantized=False.",
                self.folder,
            )


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _prune(parent: Path, partial_prefix: str) -> None:
    """Makes room for one more of a model's entries, and removes what a killed process left."""
    with suppress(OSError):  # another process may be doing the same
        entries = sorted(parent.glob("int[48]-*"), key=lambda path: -path.stat().st_mtime_ns)
        cutoff = time.time() - _ABANDONED_SECONDS
        abandoned = [path for path in parent.glob(f"{partial_prefix}*") if path.stat().st_mtime < cutoff]
        for path in (*entries[_ENTRIES_PER_MODEL - 1 :], *abandoned):
            shutil.rmtree(path, ignore_errors=True)
