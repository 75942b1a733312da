import re
import subprocess
import sys
from pathlib import Path

import pytest

from sennit.checkpoint.gguf.header import read_header
from tests.gguf.files import write
from tests.gguf.test_tensors import kimi_linear, qwen3_next

RUNS = 40_000
SHORT_VOCABULARY = {
    "tokenizer.ggml.tokens": ["a", "</s>"],
    "tokenizer.ggml.token_type": [1, 3],
    "tokenizer.chat_template": None,
}


@pytest.mark.slow
def test_no_header_gives_anything_but_one_line(tmp_path):
    pytest.importorskip("atheris", reason="atheris has no build for this platform")
    (corpus := tmp_path / "corpus").mkdir()
    models = [(name, {}, None) for name in ("llama", "gemma3", "phi3", "granite")]
    models += [build(tmp_path / build.__name__)[1:] for build in (qwen3_next, kimi_linear)]
    for architecture, keys, tensors in models:
        path = write(corpus / architecture, architecture, keys | SHORT_VOCABULARY, tensors)
        header_bytes = min(tensor.start for tensor in read_header(path).tensors.values())
        path.write_bytes(path.read_bytes()[:header_bytes])
    limits = [
        f"-atheris_runs={RUNS}",
        "-seed=1",
        "-timeout=5",
        "-rss_limit_mb=0",
        f"-artifact_prefix={tmp_path}/",
    ]
    command = [sys.executable, "-m", "tests.gguf.fuzz", corpus, *limits]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-1000:]
    assert re.search(rf"Done {RUNS} ", done.stderr)
    assert len(list(corpus.iterdir())) > 50  # it found new paths
