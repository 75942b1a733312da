"""Fuzzes the reading of GGUF headers: `python -m tests.gguf.fuzz CORPUS_FOLDER`, with libFuzzer's flags.

An input is a file's start, and is followed by zeros. Anything but a one-line CheckpointError is a finding.
"""

import resource
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["sennit.checkpoint.gguf"]):
    from sennit.checkpoint.gguf import GgufReader
    from sennit.checkpoint.gguf.header import parse_header
    from sennit.errors import CheckpointError

DATA_BYTES = 1 << 20
MAX_GROWTH_BYTES = 400 << 20
PATH = Path(sys.argv[1]).with_name("fuzzed.gguf")


def read_header_and_settings(content):
    try:
        parse_header(PATH, content + bytes(DATA_BYTES))
        with PATH.open("wb") as file:
            file.write(content)
            file.truncate(len(content) + DATA_BYTES)
        reader = GgufReader("fuzzed", PATH)
        reader.end_token_settings()
        reader.tensors()
        parse_header(PATH, content)
    except CheckpointError as error:
        assert "\n" not in str(error)


if __name__ == "__main__":
    # libFuzzer's own limit would count the peak of the process that started this one.
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + MAX_GROWTH_BYTES,) * 2)
    atheris.Setup(sys.argv, read_header_and_settings)
    atheris.Fuzz()
