"""Uses what install.sh left in $SENNIT_INSTALLS as a stranger would. `make test-package` runs both."""

import json
import os
import subprocess
import tarfile
import zipfile
from pathlib import Path

import httpx
import pytest

from benchmarks.checkpoints import prepare_file
from benchmarks.llama_cpp import LlamaCpp
from sennit.server import page
from tests.support.checkpoints import TRAINED_MODEL, scripted_checkpoint
from tests.support.serving import serving

INSTALLS = Path(os.environ["SENNIT_INSTALLS"])
ROOT = Path(__file__).parents[2]
PROMPT = "The capital of France is"
GREEDY = ("--max-tokens=6", "--temperature=0")
HASWELL = ("qemu-x86_64", "-cpu", "Haswell")  # AVX2, and nothing newer


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("PYTHONPATH", "SENNIT_ISA"):
        monkeypatch.delenv(name, raising=False)
    Path("rows.txt").write_text(PROMPT)


@pytest.fixture(params=["wheel", "git"])
def venv(request):
    return INSTALLS / request.param


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """Gives the trained model's answer, which itself would take minutes under qemu."""
    return scripted_checkpoint(tmp_path_factory.mktemp("tiny"), b"s Paris")


@pytest.fixture(scope="module")
def gguf_file():
    """As llama.cpp converts and quantizes the trained model."""
    return prepare_file(f"{TRAINED_MODEL}:Q4_K_M", LlamaCpp.build("native"))[1]


@pytest.fixture(params=["native", "haswell"])
def sennit(request, venv):
    """Makes the command line of a subcommand on a model."""
    if request.param == "native":
        start, model = [venv / "bin/sennit"], TRAINED_MODEL
    else:
        start = [*HASWELL, venv / "bin/python", venv / "bin/sennit"]
        model = request.getfixturevalue("tiny_model")
    return lambda name, *arguments: [*start, name, model, "--threads=1", *arguments]


def run(*command, status=0, stdin=""):
    result = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


def tracked(*paths):
    return set(run("git", "-C", ROOT, "ls-files", *paths).stdout.splitlines())


def test_the_source_package_holds_the_sources_and_no_build_output():
    [path] = INSTALLS.glob("dist/*.tar.gz")
    with tarfile.open(path) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert tracked("src", "csrc", "CMakeLists.txt", "LICENSE", "README.md") <= names
    assert [
        name for name in names if name.startswith(("build/", ".venv/")) or name.endswith((".so", ".pyc"))
    ] == []


def test_the_wheel_holds_the_package_its_types_and_its_licence():
    [path] = INSTALLS.glob("dist/*.whl")
    with zipfile.ZipFile(path) as archive:
        names = set(archive.namelist())
    package = {name for name in names if ".dist-info/" not in name}
    [module] = [name for name in package if name.endswith(".so")]
    assert package - {module} == {name.removeprefix("src/") for name in tracked("src")}
    assert {"sennit/py.typed", "sennit/_native.pyi", "sennit/quantize/sample.txt"} <= package
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


def test_no_heavy_package_comes_with_it(venv):
    [packages] = venv.glob("lib/*/site-packages")
    names = {path.name for path in packages.iterdir()}
    assert "sennit" in names
    assert not names & {"torch", "transformers", "onnx", "pyarrow", "ray"}


def test_a_haswell_gets_avx2(venv):
    info = json.loads(run(*HASWELL, venv / "bin/python", "-m", "sennit", "info", "--json").stdout)
    assert (info["isa"], info["available_isas"]) == ("avx2", ["portable", "avx2"])


def test_it_generates(sennit):
    assert "Paris" in run(*sennit("generate", PROMPT, *GREEDY)).stdout


def test_it_serves(sennit):
    with serving(sennit("serve")) as url:
        body = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0}
        reply = httpx.post(f"{url}/completions", json=body, timeout=300, trust_env=False)
    assert "Paris" in reply.json()["choices"][0]["text"]


def test_it_runs_a_batch(sennit):
    run(*sennit("batch", "rows.txt", "--out=replies.jsonl", *GREEDY))
    record = json.loads(Path("replies.jsonl").read_text())
    assert "Paris" in record["response"]["body"]["choices"][0]["text"]


def test_it_chats_from_a_gguf_file_and_serves_its_page(venv, gguf_file):
    reply = run(
        venv / "bin/sennit", "chat", gguf_file, "--temperature=0", stdin="What is France's capital?\n"
    )
    assert "Paris" in reply.stdout
    with serving([venv / "bin/sennit", "serve", gguf_file]) as url, httpx.Client(trust_env=False) as http:
        assert {http.get(url.removesuffix("/v1") + path).status_code for path in page.FILES} == {200}


def test_auditwheel_makes_a_manylinux_wheel_with_no_library_added():
    [path] = INSTALLS.glob("dist/*.whl")
    run("auditwheel", "repair", "--wheel-dir=repaired", path)
    [repaired] = Path("repaired").glob("*manylinux*.whl")
    with zipfile.ZipFile(repaired) as archive:
        assert len([name for name in archive.namelist() if ".so" in name]) == 1


def test_it_extracts_hidden_states(venv):
    run(venv / "bin/sennit", "extract", TRAINED_MODEL, "rows.txt", "--layers=0,-1", "--out=states")
    assert Path("states/hs_0.safetensors").is_file()


def test_a_haswell_quantizes_and_runs_the_integer_kernels(tiny_model):
    start = [*HASWELL, INSTALLS / "wheel/bin/python", "-m", "sennit"]
    assert "mean KL" in run(*start, "quantize", tiny_model, "--out=int4", "--threads=1").stdout
    assert "Paris" in run(*start, "generate", "int4", PROMPT, "--threads=1", *GREEDY).stdout


@pytest.mark.parametrize(
    ("extra", "arguments"),
    [
        ("ray", ["batch", TRAINED_MODEL, "rows.txt", "--out=replies.jsonl", "--ray=local"]),
        ("arrow", ["batch", TRAINED_MODEL, "rows.parquet", "--out=replies.jsonl"]),
        ("onnx", ["generate", "export", PROMPT]),
    ],
)
def test_a_missing_extra_is_named_in_one_line(extra, arguments):
    Path("rows.parquet").write_bytes(b"PAR1")
    Path("export").mkdir()
    Path("export/model.onnx").touch()
    config = {"model": {"type": "llama", "decoder": {"filename": "model.onnx"}}}
    Path("export/genai_config.json").write_text(json.dumps(config))
    [line] = run(INSTALLS / "wheel/bin/sennit", *arguments, status=1).stderr.splitlines()
    assert f"pip install 'sennit[{extra}]'" in line
    assert not list(Path().glob("replies*"))
