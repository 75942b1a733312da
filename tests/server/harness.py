"""A real server process on a free loopback port."""

import functools
import json
import math
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.server.launcher import SCRIPT
from tests.support.tokenizer import EOS

MODEL = "tiny"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
_PATIENCE_SECONDS = 120


def wait_for(condition):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def script(reply, *, then_end=True):
    """Fields that make the model write `reply`, which is text or token ids, and then end or go on by itself."""
    tokens = reply.encode() if isinstance(reply, str) else reply
    return {"cache_salt": SCRIPT + "".join(map(chr, [*tokens, *[EOS] * then_end]))}


def exchange(name, arguments, result, **fields):
    """A call and its result, as chat messages."""
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call], **fields},
        {"role": "tool", "tool_call_id": "1", "content": result},
    ]


def strict_json(text):
    def refuse(name):
        raise AssertionError(f"{name} isn't JSON")

    return json.loads(text, parse_constant=refuse)


def events(text):
    """The data of a stream, which must end properly."""
    *data, last = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: ")]
    assert last == "[DONE]"
    return [strict_json(item) for item in data]


def named_events(response):
    """The data of a stream in which each event is named for its type."""
    assert response.status_code == 200, response.text
    found = []
    for event in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = event.splitlines()
        found.append(strict_json(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    return found


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert "\n" not in error["message"]
    return error


class Server:
    def __init__(self, folder, *flags, key=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [
            sys.executable,
            "-m",
            "tests.server.launcher",
            "serve",
            str(folder),
            "--port=0",
            "--threads=1",
        ]
        command += [f"--served-model-name={MODEL}", *flags, *([f"--api-key={key}"] if key else [])]
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            cwd=Path(__file__).parents[2],
        )
        wait_for(lambda: "Serving at" in self.log() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log()
        self.url, port = re.search(r"(http://127\.0\.0\.1:(\d+))/v1", self.log()).groups()
        self.port = int(port)
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=self._headers, timeout=_PATIENCE_SECONDS, trust_env=False
        )
        self._later_clients = ExitStack()
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key or "none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    @functools.cached_property
    def anthropic(self):
        import anthropic

        http = self._later_clients.enter_context(anthropic.DefaultHttpxClient(trust_env=False))
        return anthropic.Anthropic(
            base_url=self.url, api_key=self.client.api_key, max_retries=0, http_client=http
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.client.close()
        self._later_clients.close()
        self.process.kill()
        self.process.communicate()
        with self._log:
            assert "Traceback" not in self.log(), self.log()

    def log(self):
        return Path(self._log.name).read_text()

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def complete(self, prompt="Hello", extra=None, **options):
        return self.client.completions.create(model=MODEL, prompt=prompt, extra_body=extra, **options)

    def chat(self, messages=HELLO, extra=None, **options):
        return self.client.chat.completions.create(
            model=MODEL, messages=messages, extra_body=extra, **options
        )

    def send(self, path, **body):
        """A request on a socket of its own, from which nothing is read."""
        data = json.dumps(body).encode()
        headers = {"Host": "localhost", "Content-Length": len(data), **self._headers}
        head = f"POST {path} HTTP/1.1\r\n" + "".join(
            f"{name}: {value}\r\n" for name, value in headers.items()
        )
        connection = socket.create_connection(("127.0.0.1", self.port), _PATIENCE_SECONDS)
        connection.sendall(head.encode() + b"\r\n" + data)
        return connection

    def metrics(self):
        """By name without `sennit_`, with any label's value after a colon."""
        return {
            ":".join([sample.name.removeprefix("sennit_"), *sample.labels.values()]): sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
        }

    def wait_for_metrics(self, **wanted):
        return wait_for(lambda: wanted.items() <= (found := self.metrics()).items() and found)

    def command(self, command):
        print(json.dumps(command), file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "None\n"

    @contextmanager
    def paused(self):
        """The engine takes only the steps that `step` grants, but still runs commands between them."""
        self.command({"steps": 0})
        try:
            yield
        finally:
            self.command({"steps": math.inf})

    def step(self, count):
        before = self.metrics()["num_steps_total"]
        self.command({"steps": count})
        return self.wait_for_metrics(num_steps_total=before + count)
