"""Times 16 streams over HTTP beside the same work offline, and the longest gap that a long prompt causes."""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import pairwise
from statistics import median

from sennit import LLM, SamplingParams, machine

NUM_STREAMS, PROMPT_TOKENS = 16, 32
_WARM_TOKENS = 8  # that each stream has before the long prompt arrives


@contextmanager
def serving(model, threads, max_model_len, flags):
    """Yields the port of a server without speculation, which looping replies would flatter."""
    command = [sys.executable, "-m", "sennit", "serve", model, "--port=0", f"--threads={threads}"]
    with subprocess.Popen(
        [*command, f"--max-model-len={max_model_len}", "--no-speculation", *flags],
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            lines = []
            for line in process.stderr:
                if found := re.match(r"Serving at .*:(\d+)/v1", line):
                    break
                lines.append(line)
            else:
                sys.exit("".join(lines))
            yield int(found[1])
        finally:
            process.terminate()


async def stream(port, prompt, max_tokens, times):
    """Appends the time at which each token arrives. A bare client, since it shares the server's cores."""
    fields = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body = json.dumps({**fields, "stream": True, "return_token_ids": True}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 24)
    try:
        writer.write(
            b"POST /v1/completions HTTP/1.0\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
            % (len(body), body)
        )
        async for line in reader:
            if b'{"error"' in line:
                raise RuntimeError(line.decode())
            if line.startswith(b"data: {"):
                times += [time.perf_counter()] * len(json.loads(line[6:])["choices"][0]["token_ids"])
    finally:
        writer.close()


async def http_seconds(port, prompts, max_tokens):
    times, start = [], time.perf_counter()
    await asyncio.gather(*(stream(port, prompt, max_tokens, times) for prompt in prompts))
    assert len(times) == len(prompts) * max_tokens
    return time.perf_counter() - start


def offline_seconds(llm, prompts, max_tokens):
    start = time.perf_counter()
    llm.generate(prompts, SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True))
    return time.perf_counter() - start


async def gaps_beside(port, prompts, long_prompt):
    """The seconds to the long prompt's first token, and the gaps in the other streams meanwhile."""
    each = [[] for _ in prompts]
    tasks = [
        asyncio.create_task(stream(port, x, None, times)) for x, times in zip(prompts, each, strict=True)
    ]

    async def wait_until(condition):
        while not all(map(condition, each)):
            for task in tasks:
                if task.done():
                    raise task.exception() or RuntimeError("a stream filled the context before the end")
            await asyncio.sleep(0.01)

    await wait_until(lambda times: len(times) >= _WARM_TOKENS)
    start = time.perf_counter()
    await stream(port, long_prompt, 1, [])
    end = time.perf_counter()
    await wait_until(lambda times: times[-1] > end)
    for task in tasks:
        task.cancel()
    return end - start, [b - a for times in each for a, b in pairwise(times) if b > start and a < end]


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `sennit serve`.")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--rounds", type=int, default=3, help="turns for each side")
    parser.add_argument("--reply-tokens", type=int, default=128)
    parser.add_argument("--long-tokens", type=int, default=4096)
    parser.add_argument(
        "--other-streams", type=int, default=4, help="that decode while the long prompt arrives"
    )
    arguments, flags = parser.parse_known_args()
    if min(value for value in vars(arguments).values() if isinstance(value, int)) < 1:
        parser.error("each number must be at least 1")
    max_tokens, rng = arguments.reply_tokens, random.Random(0)
    length = max(arguments.long_tokens, max_tokens) + PROMPT_TOKENS

    with (
        LLM(arguments.model, threads=arguments.threads, max_model_len=length, speculation=False) as llm,
        serving(arguments.model, arguments.threads, length, flags) as port,
    ):

        def prompts(count, num_tokens=PROMPT_TOKENS):  # new each time, so that none is cached
            return [rng.choices(range(llm.vocab_size), k=num_tokens) for _ in range(count)]

        offline, served = [], []
        for num_tokens in [2] + [max_tokens] * arguments.rounds:  # the first round is a warm-up
            batch = prompts(NUM_STREAMS)
            offline.append(NUM_STREAMS * num_tokens / offline_seconds(llm, batch, num_tokens))
            served.append(NUM_STREAMS * num_tokens / asyncio.run(http_seconds(port, batch, num_tokens)))
        offline, served = median(offline[1:]), median(served[1:])
        print(
            f"- {NUM_STREAMS} streams: {offline:.1f} tokens/s offline, {served:.1f} over HTTP ({served / offline:.1%})"
        )

        [long_prompt] = prompts(1, arguments.long_tokens)
        seconds, gaps = asyncio.run(gaps_beside(port, prompts(arguments.other_streams), long_prompt))
        print(
            f"- While {arguments.long_tokens} tokens prefill ({seconds:.1f} s), {arguments.other_streams} streams wait "
            f"at most {1000 * max(gaps):.0f} ms for a token (median {1000 * median(gaps):.0f} ms)"
        )


if __name__ == "__main__":
    main()
