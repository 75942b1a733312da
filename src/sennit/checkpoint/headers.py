"""Copies just the header of a weights file on the hub, into a file that has a hole in place of the rest."""

from collections.abc import Callable
from pathlib import Path

import huggingface_hub as client
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from sennit.checkpoint.gguf.header import read_header
from sennit.checkpoint.gguf.rotary import ROTARY_TENSORS
from sennit.errors import CheckpointError

# Nothing gives the length of a GGUF header, so these are tried in turn. Most of it is the vocabulary.
_GGUF_PREFIXES = [1 << bits for bits in (21, 23, 24, 25, 27)]
_MAX_HEADER_BYTES = _GGUF_PREFIXES[-1]
_PARTIAL_CONTENT = 206


def copy_header(url: str, target: Path) -> None:
    size = client.get_hf_file_metadata(url).size or 0
    with target.open("wb", buffering=0) as file:
        file.truncate(size)

        def copy(start: int, stop: int) -> bytes:
            data = _read_span(url, start, min(stop, size)) if start < min(stop, size) else b""
            file.seek(start)
            file.write(data)
            return data

        if target.suffix == ".safetensors":
            copy(8, 8 + min(int.from_bytes(copy(0, 8), "little"), _MAX_HEADER_BYTES))
        else:
            _copy_gguf_header(copy, target, size)


def _copy_gguf_header(copy: Callable[[int, int], bytes], target: Path, size: int) -> None:
    for start, stop in zip([0, *_GGUF_PREFIXES], _GGUF_PREFIXES, strict=False):
        copy(start, stop)
        try:
            tensors = read_header(target).tensors
        except CheckpointError:
            if stop >= size:
                return  # it is damaged, as the reader will say
            continue
        # The zeros after a header that is cut short may parse too.
        if min((tensor.start for tensor in tensors.values()), default=size) <= stop:
            for name in tensors.keys() & ROTARY_TENSORS:  # which are part of the config
                copy(tensors[name].start, tensors[name].start + tensors[name].num_bytes)
            return


def _read_span(url: str, start: int, stop: int) -> bytes:
    headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
    with client.get_session().stream("GET", url, headers=headers, timeout=60) as response:
        hf_raise_for_status(response)
        if response.status_code != _PARTIAL_CONTENT:
            raise CheckpointError(f"The hub doesn't send parts of {url}. Download the model, and ask again.")
        return response.read()
