"""The hub's real client, against a small hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from safetensors.numpy import save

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


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        if "/resolve/" in path:
            body = files[name := path.split("/", 5)[5]]
            if self.command == "GET":
                self.server.downloads.append(name)
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(b), "oid": digest(b)} for n, b in files.items()]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "owner/model", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", digest(body))
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()


def digest(body):
    return hashlib.sha1(body).hexdigest()


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.downloads = NEEDED | {name: name.encode() for name in UNNEEDED}, []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))} | {
        "HF_HOME": str(tmp_path),
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }

    def open_model(config_only=False, **variables):
        server.downloads.clear()
        command = [sys.executable, "-c", OPEN.format(config_only)]
        result = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
        return (result.stdout or result.stderr).splitlines()[-1]

    server.open_model = open_model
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


def test_a_quantized_model_is_refused_before_its_weights_are_downloaded(hub):
    hub.files["config.json"] = b'{"quantization_config": {"quant_method": "gptq"}}'
    assert "quantized with gptq" in hub.open_model()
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
    assert "hf download owner/model --include 'cpu/int4/*'" in hub.open_model()
