"""Runs the commands of the Dockerfile and of the systemd unit, with a folder standing for the root."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.support.checkpoints import TRAINED_MODEL
from tests.support.serving import serving

CHECKOUT = Path(__file__).parents[2]
ROOT = Path(os.environ["SENNIT_INSTALLS"]) / "tmp" / "root"
# The kernels then come from the cache that install.sh filled.
CACHED_BUILD = [f"CCACHE_BASEDIR={ROOT}", "CCACHE_NOHASHDIR=1", "CMAKE_CXX_COMPILER_LAUNCHER=ccache"]


def rooted(name):
    text = (CHECKOUT / "deploy" / name).read_text()
    return re.sub(r"(?<![\w./])/(src|wheels|opt|data|etc|var)\b", rf"{ROOT}/\1", text)


def instructions(kind):
    return re.findall(rf"^{kind} (.*)", rooted("Dockerfile"), re.MULTILINE)


def environment(settings):
    return os.environ | dict(setting.split("=") for setting in settings)


def assert_it_serves(url):
    body = {"prompt": "The capital of France is", "max_tokens": 6, "temperature": 0}
    with httpx.Client(timeout=300, trust_env=False) as http:
        assert "Paris" in http.post(f"{url}/completions", json=body).text
        assert "<title>Sennit" in http.get(url.removesuffix("v1")).text


@pytest.fixture(scope="module", autouse=True)
def image():
    ignored = [Path(line).name for line in rooted("Dockerfile.dockerignore").split()]
    shutil.copytree(CHECKOUT, ROOT / "src", ignore=shutil.ignore_patterns(*ignored))
    for command in instructions("RUN"):
        subprocess.run(command, shell=True, check=True, cwd=ROOT, env=environment(CACHED_BUILD))


def test_the_image_serves_and_is_healthy_only_then():
    [entry], [check] = instructions("ENTRYPOINT"), instructions("HEALTHCHECK .*? CMD")
    command = [*json.loads(entry), TRAINED_MODEL, "--host=127.0.0.1"]
    with serving(command, env=environment(instructions("ENV")), cwd=ROOT) as url:
        check = json.loads(check.replace("8000", str(httpx.URL(url).port)))
        assert subprocess.run(check).returncode == 0
        assert_it_serves(url)
    assert subprocess.run(check, capture_output=True).returncode == 1


def test_the_unit_serves_from_its_config():
    (ROOT / "etc/sennit").mkdir(parents=True)
    (ROOT / "etc/sennit/sennit.toml").write_text(rooted("sennit.toml"))
    unit = rooted("sennit.service")
    [command], variables = (re.findall(rf"^{key}=(.*)", unit, re.M) for key in ("ExecStart", "Environment"))
    with serving(shlex.split(command), env=environment(variables), cwd=ROOT) as url:
        assert_it_serves(url)
    assert (ROOT / "var/cache/sennit/prefixes").is_dir()


def test_systemd_accepts_the_unit(tmp_path):
    (path := tmp_path / "sennit.service").write_text(rooted("sennit.service"))
    done = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert done.returncode == 0 and "sennit.service" not in done.stderr, done.stderr
