"""Puts a text, or a query and a document, between the tokens that an embedding or reranking model expects."""

import copy
import functools
import itertools
from dataclasses import dataclass

import tokenizers

from sennit.engine.allowance import allowance
from sennit.engine.request import Prompt
from sennit.errors import CheckpointError
from sennit.text.messages import check_text
from sennit.text.windows import WindowEncoder


def leading_tokens(windows: WindowEncoder, text: str, count: int) -> list[int]:
    check_text(text, "The text")
    allowance.get().check()
    return windows.leading(text, count, lambda _: allowance.get().check())


@dataclass(frozen=True)
class Frame:
    """The tokens before, between and after one text or two, and the token types of all these parts in order."""

    edges: list[list[int]]
    types: list[int]

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer, num_texts: int) -> "Frame":
        """As the tokenizer's post-processor has it."""
        probe = backend.encode("a", "a" if num_texts == 2 else None)
        edges, types = [list[int]() for _ in range(num_texts + 1)], [0] * (2 * num_texts + 1)
        num_begun = 0
        for token, token_type, text in zip(probe.ids, probe.type_ids, probe.sequence_ids, strict=True):
            if text is None:
                edges[num_begun].append(token)
            else:
                num_begun = text + 1
            types[2 * num_begun - (text is not None)] = token_type
        if num_begun != num_texts:
            raise CheckpointError("the tokenizer gives no token for the text 'a'; download its files again")
        return cls(edges, types)

    @functools.cached_property
    def num_tokens(self) -> int:
        return sum(map(len, self.edges))

    def around(self, *texts: list[int]) -> Prompt:
        parts = [self.edges[0], *itertools.chain(*zip(texts, self.edges[1:], strict=True))]
        types = ([kind] * len(part) for kind, part in zip(self.types, parts, strict=True))
        return Prompt(
            list(itertools.chain(*parts)),
            token_types=list(itertools.chain(*types)) if any(self.types) else None,
        )


def cut_longest_first(first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
    """As transformers cuts a pair: the shorter text keeps up to half of the room, and the longer has the rest."""
    if len(first) > len(second):
        return cut_longest_first(second, first, room)[::-1]
    first = first[: room // 2]
    return first, second[: room - len(first)]


class YesOrNo:
    """The question that Qwen3's rerankers were trained to answer."""

    QUESTION = (
        "Judge whether the Document meets the requirements based on the Query and the Instruct provided."
    )
    INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.answers = [token for token in map(backend.token_to_id, ("yes", "no")) if token is not None]
        edges = (
            f'<|im_start|>system\n{self.QUESTION} Note that the answer can only be "yes" or "no".<|im_end|>\n'
            "<|im_start|>user\n",
            "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
        )
        self.frame = Frame([backend.encode(edge, add_special_tokens=False).ids for edge in edges], [0] * 3)
        # A document that spells out the end of a turn must not be able to answer for the model.
        literal = copy.deepcopy(backend)
        literal.encode_special_tokens = True
        self.windows = WindowEncoder(literal)

    @classmethod
    def lead(cls, query: str, instruction: str) -> str:
        """What the document follows, after a space."""
        return f"<Instruct>: {instruction or cls.INSTRUCTION}\n<Query>: {query}\n<Document>:"
