"""Times greedy decoding of real prompts with speculation off and on, beside llama.cpp's lookup decoding."""

import argparse
import re
import tempfile
import time
import tomllib
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

from benchmarks.checkpoints import prepare
from benchmarks.llama_cpp import VERSION, LlamaCpp, note, run
from benchmarks.timing import SETTLE_SECONDS
from sennit import LLM, SamplingParams, machine
from sennit.bench.report import cpu_name

PROMPTS = tomllib.loads(Path(__file__).with_name("speculation_prompts.toml").read_text())
NUM_SINGLE_CHATS = 3
CONTEXT_TOKENS = 2048
SEED = 0


def run_sennit(llm, conversations, max_tokens, temperature=0):
    """Totals for the decoding that follows the last first token, and the replies."""
    before = llm.stats()
    outputs = llm.chat(
        conversations, SamplingParams(temperature=temperature, seed=SEED, max_tokens=max_tokens)
    )
    after, replies = llm.stats(), [output.outputs[0].token_ids for output in outputs]
    prefilled = max(output.metrics.first_token_time for output in outputs)
    return Counter(
        tokens=sum(len(reply) - 1 for reply in replies),
        seconds=max(output.metrics.finished_time for output in outputs) - prefilled,
        drafted=after.num_drafted_tokens - before.num_drafted_tokens,
        accepted=after.num_accepted_tokens - before.num_accepted_tokens,
    ), replies


def run_peer(program, gguf, threads, prompt, max_tokens, draft_tokens, temperature=0, more_flags=()):
    """The same totals. With no drafted tokens, the program's loop is plain decoding."""
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        flags = ["-m", gguf, "-t", threads, "-fa", "on", "-c", CONTEXT_TOKENS, "--no-escape", *more_flags]
        flags += ["--temp", temperature, "--seed", SEED, "--top-k", 0, "--top-p", 1, "--min-p", 0]
        # It stops one token after the number that it is given.
        flags += ["-n", max_tokens - 1, "--spec-draft-n-max", draft_tokens, "--log-file", log.name]
        run(program, *flags, "-p", prompt)
        report = log.read()
    found = re.search(
        r"decoded +(\d+) tokens in +([\d.]+).*n_drafted += (\d+).*n_accept += (\d+)", report, re.DOTALL
    )
    if found is None:
        raise SystemExit(f"{program} printed no timings:\n{report[-2000:]}")
    tokens, seconds, drafted, accepted = map(float, found.groups())
    return Counter(tokens=tokens - 1, seconds=seconds, drafted=drafted, accepted=accepted)


def peer_program(name):
    peer = LlamaCpp.build("native")
    peer.checked_features(machine.isa())
    if not (program := peer.programs / name).is_file():
        run("cmake", "--build", peer.programs.parent, "--target", program.name)
    return program


def measure(llms, peer, arguments):
    """Totals by workload and engine, and then by whether it speculates. Off and on take turns."""
    workloads = {
        "quoting": [[prompt] for prompt in PROMPTS["quoting"]],
        "chat": [[prompt] for prompt in PROMPTS["chat"][:NUM_SINGLE_CHATS]],
        "16 streams": [PROMPTS["chat"]],
    }
    totals = defaultdict(lambda: defaultdict(Counter))
    for turn in range(arguments.rounds):
        order = (True, False) if turn % 2 else (False, True)
        for name, batches in workloads.items():
            note(f"Round {turn + 1}: {name}")
            for batch in batches:
                conversations, replies = [[{"role": "user", "content": text}] for text in batch], {}
                for is_on in order:
                    time.sleep(SETTLE_SECONDS)
                    counts, replies[is_on] = run_sennit(llms[is_on], conversations, arguments.reply_tokens)
                    totals[name, "Sennit"][is_on] += counts
                if replies[True] != replies[False]:
                    raise SystemExit(f"speculation changed a reply to {batch!r:.80}")
                if peer is not None and len(batch) == 1:  # llama-lookup decodes one sequence
                    prompt = llms[False].get_tokenizer().encode_chat(conversations[0]).text
                    for is_on in order:
                        counts = peer(prompt, arguments.reply_tokens, arguments.peer_draft * is_on)
                        totals[name, "llama.cpp"][is_on] += counts
    return totals


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--rounds", type=int, default=2, help="turns for each side on each prompt")
    parser.add_argument("--reply-tokens", type=int, default=128, help="at most")
    parser.add_argument(
        "--peer-draft", type=int, default=3, help="llama.cpp's longest draft; 3 is its default"
    )
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.rounds, arguments.peer_draft, arguments.reply_tokens - 1) < 1:
        parser.error("--threads, --rounds and --peer-draft must be at least 1, and --reply-tokens at least 2")
    return arguments


def main():
    arguments = parse_arguments()
    model, peer = arguments.model, None
    if not arguments.no_peer:
        model, gguf = prepare(model)
        peer = partial(run_peer, peer_program("llama-lookup"), gguf, arguments.threads)
    # The step limit lets all 16 prompts share a step, so that the streams start together.
    options = {"dtype": "bfloat16", "max_num_batched_tokens": CONTEXT_TOKENS, "enable_prefix_caching": False}
    open_llm = partial(LLM, model, threads=arguments.threads, **options)
    with open_llm(speculation=False) as plain, open_llm(speculation=True) as speculating:
        for llm in (plain, speculating):
            llm.generate(PROMPTS["quoting"][0], SamplingParams(temperature=0, max_tokens=4))  # a warm-up
        totals = measure({False: plain, True: speculating}, peer, arguments)

    print(
        f"Decode tokens a second in bf16, over {arguments.rounds} rounds. Token counts are of one round.\n"
        f"Hardware: {arguments.threads} threads of {cpu_name()}. Sennit uses {machine.isa()}."
    )
    if peer is not None:
        print(f"llama.cpp: from llama-cpp-python {VERSION}, drafting up to {arguments.peer_draft} tokens.")
    print("\n| Workload | Engine | Off | On | Ratio | Tokens | Drafted | Accepted |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for labels, sides in totals.items():
        off, on = (sides[is_on]["tokens"] / sides[is_on]["seconds"] for is_on in (False, True))
        counts = (f"{sides[True][key] / arguments.rounds:,.0f}" for key in ("tokens", "drafted", "accepted"))
        print(f"| {' | '.join([*labels, f'{off:,.1f}', f'{on:,.1f}', f'{on / off:.2f}', *counts])} |")


if __name__ == "__main__":
    main()
