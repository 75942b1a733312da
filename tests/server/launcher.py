"""The `sennit` command, with handles that let a test pace the engine and put words in the model's mouth.

Each line on stdin is a command, answered by a line on stdout. The end of stdin stops the server.
"""

import asyncio
import json
import math
import os
import signal
import sys
import threading
import time
from queue import SimpleQueue

from sennit.cli import main
from sennit.engine.core import EngineCore
from sennit.engine.encoding import EncoderCore
from sennit.engine.request import Sequence
from sennit.engine.thread import EngineThread
from sennit.text import Tokenizer
from tests.support.engine import assert_nothing_is_held

SCRIPT = "script:"  # a cache_salt that starts so goes on with the reply's token ids, as code points
state = {"steps": math.inf, "is_doomed": False}
engines = SimpleQueue()


def wrap(owner, *names):
    def replace(wrapper):
        for name in names:
            real = getattr(owner, name)
            setattr(owner, name, lambda *args, real=real, **options: wrapper(real, *args, **options))

    return replace


def instrument():
    @wrap(EngineThread, "__init__")
    def _(real, engine, *args):
        real(engine, *args)
        engines.put(engine)

    def paced(real, core):
        if state["is_doomed"]:
            raise RuntimeError("a fault on purpose")
        if not state["steps"]:
            return time.sleep(0.002)
        state["steps"] -= 1
        real(core)

    for kind in (EngineCore, EncoderCore):
        wrap(kind, "step")(paced)

    @wrap(Sequence, "append")
    def _(real, sequence, token, *args):
        if (salt := sequence.request.prompt.cache_salt or "").startswith(SCRIPT):
            rest = salt.removeprefix(SCRIPT)[len(sequence.output.token_ids) :]
            token = ord(rest[0]) if rest else token
        return real(sequence, token, *args)

    @wrap(Tokenizer, "encode", "encode_chat", "decode")
    def _(real, *args, **options):
        assert asyncio._get_running_loop() is None, "this blocks the event loop"
        return real(*args, **options)


def run(core, command):
    if command == "assert_nothing_is_held":
        assert_nothing_is_held(core)
    else:
        state.update(command)


def obey():
    engine = engines.get()
    for line in open(sys.stdin.fileno(), "rb", buffering=0, closefd=False):  # noqa: SIM115
        done = engine.post(lambda core, line=line: run(core, json.loads(line)))
        print(repr(done.exception()), flush=True)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    instrument()
    threading.Thread(target=obey, daemon=True).start()
    main()
