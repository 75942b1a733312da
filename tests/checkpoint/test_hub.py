"""The hub's real client, against a small hub on loopback."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import gguf
import numpy as np
import pytest
from safetensors.numpy import save

from sennit.checkpoint import Checkpoint
from sennit.checkpoint.variants import choose_gguf
from sennit.errors import InvalidArgumentError
from tests.checkpoint.quantizers import compressed
from tests.support.checkpoints import checkpoint

COMMIT = "1" * 40
NEEDED = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b'{"a": 1}',
    "chat_template.jinja": b"{{ messages }}",
    "model.safetensors.index.json": b'{"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}',
    "a.safetensors": save({"x": np.ones(2)}),
    "b.safetensors": save({"y": np.ones(2)}),
}
UNNEEDED = ["pytorch_model.bin", "consolidated.safetensors", "original/config.json", "model.py", "vocab.json"]
OPEN = """
import sys
from sennit.checkpoint import Checkpoint
checkpoint = Checkpoint.open("owner/model", config_only={0})
print([] if {0} else sorted(checkpoint.tensors()), "huggingface_hub" in sys.modules)
"""
FETCH = """
import json
from sennit.checkpoint import hub
from sennit.errors import SennitError
def fetch(name, revision):
    try:
        assert hub.is_on_hub(name)
        return str(hub.fetch(name, revision, config_only=False)).partition("/snapshots/")[2]
    except SennitError as error:
        return str(error)
print(json.dumps([fetch(*call) for call in {0}]))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        self.server.requests.append(path)
        revision = (re.search("/(?:resolve|tree|revision)/([^/]+)", path) or [None, "main"])[1]
        revisions = {"main": (COMMIT, self.server.files)} | self.server.revisions
        found = [entry for name, entry in revisions.items() if revision in (name, entry[0])]
        if not found:
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        commit, files = found[0]
        headers = {"X-Repo-Commit": commit}
        if "/resolve/" in path:
            if (body := files.get(name := path.split("/", 5)[5])) is None:
                return self.reply(404, b"{}", headers | {"X-Error-Code": "EntryNotFound"})
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                self.server.spans.append(len(body := body[int(span[1]) : int(span[2]) + 1]))
                return self.reply(206, body, headers)
            if self.command == "GET":
                self.server.downloads.append(name)
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(b), "oid": digest(b)} for n, b in files.items()]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "owner/model", "sha": commit, "siblings": siblings}).encode()
        return self.reply(200, body, headers)

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body)), "ETag": digest(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()


def digest(body):
    return hashlib.sha1(body).hexdigest()


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.downloads = NEEDED | {name: name.encode() for name in UNNEEDED}, []
    server.revisions, server.requests, server.spans = {}, [], []
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))} | {
        "HF_HOME": str(tmp_path),
        "SENNIT_CACHE": str(tmp_path / "sennit"),
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }

    def run(code, **variables):
        """The last line that the code prints, or its error."""
        server.downloads.clear()
        server.requests.clear()
        command = [sys.executable, "-c", code]
        result = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
        return (result.stdout or result.stderr).splitlines()[-1]

    def fetch(*calls, **variables):
        """For each name, or name and revision: the model's path in its snapshot, or the error."""
        calls = [[call, None] if isinstance(call, str) else call for call in calls]
        return json.loads(run(FETCH.format(calls), **variables))

    server.run, server.fetch = run, fetch
    server.open_model = lambda config_only=False, **variables: run(OPEN.format(config_only), **variables)
    yield server
    server.shutdown()
    server.server_close()


def test_only_needed_files_are_downloaded_and_a_partial_cache_is_completed(hub, tmp_path):
    assert hub.open_model(config_only=True) == "[] True"
    assert hub.downloads == ["config.json"]
    assert "nor complete in the cache" in hub.open_model(HF_HUB_OFFLINE="1")
    assert hub.open_model() == "['x', 'y'] True"
    assert set(hub.downloads) == NEEDED.keys() - {"config.json"}
    assert hub.open_model() == "['x', 'y'] False"

    template = tmp_path / "hub/models--owner--model/snapshots" / COMMIT / "chat_template.jinja"
    template.unlink()
    assert hub.open_model() == "['x', 'y'] True"
    assert template.exists()


def test_an_unknown_quantization_is_refused_before_its_weights_are_downloaded(hub):
    hub.files["config.json"] = b'{"quantization_config": {"quant_method": "bitsandbytes"}}'
    assert "quantized with bitsandbytes" in hub.open_model()
    assert hub.downloads == ["config.json"]


EXPORT = {
    "genai_config.json": b'{"model": {"type": "llama", "decoder": {"filename": "model.onnx"}}}',
    "tokenizer.json": b'{"a": 1}',
    "model.onnx": b"graph",
    "model.onnx.data": b"weights",
}


def test_an_onnx_export_is_downloaded_and_completed(hub, tmp_path):
    hub.files = EXPORT | {"other.onnx": b"unneeded", "training_args.bin": b"pickle"}
    assert hub.open_model() == "[] True"
    assert set(hub.downloads) == EXPORT.keys()
    assert hub.open_model() == "[] False"

    weights = tmp_path / "hub/models--owner--model/snapshots" / COMMIT / "model.onnx.data"
    weights.unlink()
    assert hub.open_model(config_only=True) == "[] True"
    assert weights.exists()


def test_onnx_exports_in_folders_are_pointed_out(hub):
    hub.files = {
        f"{folder}/{name}": body for folder in ("a-gpu", "cpu/int4") for name, body in EXPORT.items()
    }
    refusal, folder = hub.fetch("owner/model", "hf://owner/model/cpu/int4")
    assert refusal.endswith("such as hf://owner/model/cpu/int4")
    assert folder == f"{COMMIT}/cpu/int4"
    assert set(hub.downloads) == {f"cpu/int4/{name}" for name in EXPORT}


GGUFS = [
    "BF16/m-BF16-00001-of-00002.gguf",
    "BF16/m-BF16-00002-of-00002.gguf",
    "m-IQ4_XS.gguf",
    "m-Q4_K_M.gguf",
    "m-Q8_0.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m.f16.gguf",
    "m[v2]-Q6_K.gguf",
    "a-mmproj-F16.gguf",
    "imatrix.gguf",
]


def test_a_tag_or_an_address_downloads_one_gguf_model(hub):
    hub.files = {name: name.encode() for name in (*GGUFS, "README.md", "config.json")}
    wanted = {
        "owner/model": "m-Q4_K_M.gguf",
        "owner/model:q4_k_xl": "m-UD-Q4_K_XL.gguf",
        "owner/model:F16": "m.f16.gguf",
        "hf.co/owner/model:BF16": GGUFS[0],
        "owner/model:Q6_K": "m[v2]-Q6_K.gguf",
        "https://huggingface.co/owner/model/tree/main/BF16": GGUFS[0],
        f"https://huggingface.co/owner/model/blob/main/{GGUFS[1]}": GGUFS[0],
        "https://huggingface.co/owner/model/resolve/main/m-IQ4_XS.gguf?download=true": "m-IQ4_XS.gguf",
        "https://huggingface.co/owner/model?show_file_info=m-IQ4_XS.gguf": "m-IQ4_XS.gguf",
    }
    paths = [f"{COMMIT}/{name}" for name in wanted.values()]
    assert hub.fetch(*wanted) == paths
    assert sorted(hub.downloads) == sorted({*wanted.values(), GGUFS[1]})
    assert hub.fetch(*wanted, "owner/model:Q4_K_M") == [*paths, paths[0]]
    assert hub.requests == []
    lacking, unknown = hub.fetch("owner/model:Q8_0", "owner/model:Q4_K", HF_HUB_OFFLINE="1")
    assert "it lacks m-Q8_0.gguf" in lacking
    assert "no GGUF file for Q4_K. It has BF16/m-BF16-00001-of-00002.gguf, m-IQ4_XS.gguf" in unknown


def test_with_no_tag_q4_k_m_comes_before_q8_0_and_that_before_any():
    assert choose_gguf("repo", ["a-Q2_K.gguf", "b-Q8_0.gguf", "c-UD-Q4_K_M.gguf"], None) == "c-UD-Q4_K_M.gguf"
    assert choose_gguf("repo", ["a-Q2_K.gguf", "b-Q8_0.gguf", "mtp-Q4_K_M.gguf"], None) == "b-Q8_0.gguf"
    assert choose_gguf("repo", ["z.gguf", "mmproj.gguf"], None) == "z.gguf"


def test_what_names_no_model_is_refused_before_any_download(hub):
    hub.files = NEEDED | {"m-Q8_0-00001-of-00002.gguf": b"first"}
    refusals = {
        ("owner/model:Q8_0", None): "has no file m-Q8_0-00002-of-00002.gguf",
        ("hf://owner/model/other.gguf", None): "has no file other.gguf",
        ("owner/model", "v9"): "has no revision 'v9'",
        ("hf://owner/model@v1", "v2"): "the address names 'v1'",
        ("hf://datasets/owner/model", None): "isn't the address of a model",
        ("https://models.invalid/m.gguf", None): "isn't the address of a model on the hub",
    }
    for message, expected in zip(hub.fetch(*refusals), refusals.values(), strict=True):
        assert expected in message
    assert hub.downloads == []


def test_a_revision_is_kept_apart_from_main(hub, tmp_path):
    other = "2" * 40
    hub.revisions["v1"] = (other, NEEDED | {"tokenizer.json": b'{"b": 2}'})
    calls = [("owner/model", "v1"), "owner/model", ("owner/model", other), "hf.co/owner/model/tree/v1"]
    assert hub.fetch(*calls) == hub.fetch(*calls, HF_HUB_OFFLINE="1") == [other, COMMIT, other, other]
    with pytest.raises(InvalidArgumentError, match="not on the hub"):
        Checkpoint.open(tmp_path, revision="v1")


def test_a_newer_commit_is_used_once_the_client_has_downloaded_it(hub):
    newer = "3" * 40
    assert hub.fetch("owner/model") == [COMMIT]
    hub.revisions["main"] = (newer, NEEDED | {"tokenizer.json": b'{"b": 2}'})
    update = "import huggingface_hub; huggingface_hub.snapshot_download('owner/model')"
    assert hub.run(update + FETCH.format([("owner/model", None)])) == json.dumps([newer])


def test_a_cache_that_transformers_filled_loads_offline(hub, tmp_path):
    hub.files |= {"chat_template.json": b'{"chat_template": "x"}'}
    fill = (
        f"import huggingface_hub as h; print(h.snapshot_download('owner/model', allow_patterns={[*NEEDED]}))"
    )
    snapshot = Path(hub.run(fill))
    assert hub.open_model(HF_HUB_OFFLINE="1") == "['x', 'y'] True"

    (snapshot / "tokenizer.json").rename(tmp_path / "away")
    assert "it lacks tokenizer.json" in hub.open_model(HF_HUB_OFFLINE="1")
    (tmp_path / "away").rename(snapshot / "tokenizer.json")
    shutil.rmtree(snapshot.parents[1] / "trees")  # as older clients leave a cache
    assert hub.open_model(HF_HUB_OFFLINE="1") == "['x', 'y'] True"
    assert hub.open_model() == "['x', 'y'] True"
    assert hub.downloads == ["chat_template.json"]


def test_info_downloads_only_the_headers_of_quantized_models(hub, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m-Q8_0.gguf", "llama")
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 256, "feed_forward_length": 32}
    for key, value in (sizes | {"attention.head_count": 4}).items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_token_list([f"{index:050}" for index in range(50_000)])  # more than the first request brings
    table = np.zeros((50_000, 256 // 32 * 34), np.uint8)
    writer.add_tensor("token_embd.weight", table, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    config = {"model_type": "llama", "vocab_size": 32, "hidden_size": 64, "intermediate_size": 640}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 64}
    up = "model.layers.0.mlp.up_proj.weight"
    hub.files = {
        "m-Q8_0.gguf": (tmp_path / "m-Q8_0.gguf").read_bytes(),
        "config.json": json.dumps(config | {"quantization_config": compressed(num_bits=8)}).encode(),
        "model.safetensors": save({up: np.ones((640, 64), np.int8), f"{up}_scale": np.ones(640, np.float16)}),
    }
    code = (
        "import json; from sennit.info import describe; "
        "print(json.dumps([describe(name)['stored_types'] for name in ('owner/model:Q8_0', 'owner/model')]))"
    )
    [[blocks], [integers]] = json.loads(hub.run(code))
    assert (blocks["type"], blocks["file_bytes"]) == ("Q8_0", table.size)
    assert blocks["memory_bytes"] == pytest.approx(table.size, rel=0.05)
    assert (integers["type"], integers["file_bytes"]) == ("compressed-tensors int8", 640 * 66)
    assert hub.downloads == ["config.json"]
    assert 8 << 20 < sum(hub.spans) < (8 << 20) + 1000


@pytest.mark.slow
def test_a_model_that_transformers_itself_downloaded_runs_offline(hub):
    hub.files = {path.name: path.read_bytes() for path in checkpoint().iterdir()}
    hub.files["chat_template.json"] = b'{"chat_template": "x"}'
    fill = "from transformers import AutoModelForCausalLM as M, AutoTokenizer as T; "
    assert hub.run(fill + "print(all(each.from_pretrained('owner/model') for each in (M, T)))") == "True"
    assert "model.safetensors" in hub.downloads and "chat_template.json" not in hub.downloads
    run = "import sennit; print(len(sennit.LLM('owner/model', threads=1).generate('a')))"
    assert hub.run(run, HF_HUB_OFFLINE="1") == "1"
