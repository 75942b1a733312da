"""The `sennit` command, whose model writes the text in $REPLY and ends. It logs each prompt to $PROMPTS."""

import json
import os
import time

from sennit.cli import main
from sennit.engine.request import Sequence
from tests.support.tokenizer import EOS

REPLY = [*os.environ["REPLY"].encode(), EOS]
append = Sequence.append


def append_scripted(sequence, _, *others):
    position = len(sequence.output.token_ids)
    if not position:
        with open(os.environ["PROMPTS"], "a") as log:
            print(json.dumps(sequence.request.prompt.text), file=log)
    time.sleep(float(os.environ.get("TOKEN_SECONDS", 0)))
    return append(sequence, REPLY[position], *others)


if __name__ == "__main__":
    Sequence.append = append_scripted
    main()
