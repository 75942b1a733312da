"""How far one model's next-token distributions lie from another's."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sennit.checkpoint import read_text
from sennit.engine.outputs import LogprobRow
from sennit.engine.params import SamplingParams
from sennit.errors import InvalidArgumentError
from sennit.llm import LLM
from sennit.text import Tokenizer

# Two models' logprobs for this many tokens are in memory at once.
CHUNK_TOKENS = 256


@dataclass(frozen=True)
class Agreement:
    mean_kl: float  # KL(reference || other), in nats
    top_token_agreement: float
    num_tokens: int


def read_sample(
    tokenizer: Tokenizer, path: str | os.PathLike[str] | None = None, length: int = CHUNK_TOKENS
) -> list[list[int]]:
    """A text file, by default a short built-in one, as prompts that each start as a document does."""
    text = read_text(Path(__file__).with_name("sample.txt") if path is None else path)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    if len(tokens) < 2:
        raise InvalidArgumentError(f"{path} has {len(tokens)} tokens; expected at least 2", "text")
    start = tokenizer.encode("")
    step = length - len(start)
    return [start + tokens[first : first + step] for first in range(0, len(tokens), step)]


def measure_agreement(
    reference: LLM, others: Sequence[LLM], prompts: Iterable[Sequence[int]], *, first: int = 1
) -> list[Agreement]:
    """Compares each of `others` with `reference`, on the predictions of each prompt's tokens from `first` on."""

    def score(llm: LLM, prompt: Sequence[int]) -> list[LogprobRow]:
        [output] = llm.generate([prompt], SamplingParams(max_tokens=0, prompt_logprobs=-1))
        return [row for row in (output.prompt_logprobs or [])[first:] if row is not None]

    totals, count = np.zeros((len(others), 2)), 0
    for prompt in prompts:
        expected = score(reference, prompt)
        count += len(expected)
        for total, other in zip(totals, others, strict=True):
            for rows in zip(expected, score(other, prompt), strict=True):
                p, q = (row.top_logprobs for row in rows)
                total += (np.exp(p) * (p - q)).sum(dtype=np.float64), p.argmax() == q.argmax()
    if not count:
        raise InvalidArgumentError(f"no prompt has more than {first} tokens, so nothing can be compared")
    return [Agreement(float(kl / count), float(same / count), count) for kl, same in totals]
