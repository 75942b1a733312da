"""The two jobs as command lines, with inputs for them and ways to read their outputs."""

import json
import random
import subprocess
import sys
import time

from tests.support.checkpoints import checkpoint


def write_rows(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def mixed_rows(count, max_length=60):
    """Text, tokens and chats, whose replies differ in length and so finish out of order."""
    rng, rows = random.Random(0), []
    for index in range(count):
        text = "Once upon a time " + "".join(rng.choices("abcdé ", k=rng.randint(1, max_length)))
        forms = [{"text": text}, {"input_ids": list(text.encode())}, {"messages": [user(text)]}]
        rows.append({**forms[index % 3], "max_tokens": rng.randint(1, 30)})
    return rows


def user(text):
    return {"role": "user", "content": text}


def command(job, source, out, *flags, model=None):
    layers = ["--layers", "0,-1"] if job == "extract" else []
    return [job, model or checkpoint("llama"), source, "--out", out, "--threads", 1, *layers, *flags]


def start(arguments, **options):
    return subprocess.Popen(
        [sys.executable, "-m", "sennit", *map(str, arguments)], stderr=subprocess.PIPE, text=True, **options
    )


def finish(process):
    try:
        lines = process.communicate(timeout=600)[1].splitlines()
    finally:
        process.kill()
    return process.returncode, lines


def contents(out):
    """Every byte of an output, hidden files and all."""
    return {path.name: path.read_bytes() for path in out.iterdir()} if out.is_dir() else out.read_bytes()


def records(out):
    return [json.loads(line) for line in out.read_bytes().splitlines()]


def count_rows(out):
    if out.is_dir():
        return len(list(out.glob("hs_*.safetensors")))
    return out.read_bytes().count(b"\n") if out.exists() else 0


def wait_for_rows(process, out, count):
    while count_rows(out) < count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
