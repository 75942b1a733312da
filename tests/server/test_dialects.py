"""What Chat Completions, Responses and Messages have in common."""

import random

import pytest

from tests.server.dialects import PARAMETERS, SAY, call_text, every_talk
from tests.server.harness import script

TEXTS = ["a", "naïve 🙂", 'a "quote"\nand a line', "</tool_call>", "a\u2028b", "{"]


def agreed(talks, max_tokens, **extra):
    first, *others = [talk.ask(max_tokens, **extra) for talk in talks]
    assert others == [first] * len(others)
    return first


def tell(talks, text):
    for talk in talks:
        talk.tell(text)


def random_reply(rng):
    """As the model writes it, and its reasoning and calls."""
    reasoning, texts = rng.choice(["", *TEXTS]), rng.sample(TEXTS, rng.randrange(3))
    before, after = rng.choice(["", "Sure.", "A line.\n\n"]), rng.choice(["", " Done."] if texts else ["Hi"])
    written = (
        f"<think>{reasoning}</think>" * bool(reasoning) + before + "".join(map(call_text, texts)) + after
    )
    return written, reasoning, [("say", {"text": text}) for text in texts]


@pytest.mark.parametrize("seed", range(3))
def test_a_conversation_gives_the_same_tokens_in_each_dialect_streamed_or_not(server, seed):
    """The last reply is sampled from random weights, so any other token in its prompt would change it."""
    rng, talks = random.Random(seed), every_talk(server)
    for _ in range(2):
        written, reasoning, calls = random_reply(rng)
        tell(talks, rng.choice(TEXTS))
        reply = agreed(talks, 400, **script(written))
        assert (reply.reasoning, reply.calls, reply.is_cut_off) == (reasoning, calls, False)
        assert reply.num_reply_tokens == len(written.encode()) + 1
    tell(talks, "And now?")
    printable = {str(byte): 30 for byte in range(ord("a"), ord("z") + 1)}  # text then shows every token
    reply = agreed(talks, 32, seed=seed, temperature=1, logit_bias=printable)
    assert (len(reply.text), reply.is_cut_off) == (32, True)
    assert len(set(reply.text)) > 4


def test_the_turn_after_a_call_reuses_the_prompt_before_it(server):
    for index, talk in enumerate(every_talk(server)):
        talk.system = f"{index}: no other test starts like this."
        talk.tell("Say a.")
        salt = script(call_text("a"))
        first = talk.ask(100, **salt)
        assert talk.num_cached_tokens < first.num_prompt_tokens - 40
        talk.ask(1, **salt)
        assert talk.num_cached_tokens >= first.num_prompt_tokens - 1


def test_a_strict_tool_is_held_to_its_schema_though_the_choice_is_auto(server):
    parameters = PARAMETERS | {"properties": {"text": {"enum": ["left", "right"]}}}
    talks = every_talk(server, functions=[SAY | {"parameters": parameters, "strict": True}])
    tell(talks, "Go.")
    start = script('<tool_call>\n{"name": "say", "arguments": {', then_end=False)
    extra = {"seed": 0, "chat_template_kwargs": {"enable_thinking": False}, "logit_bias": {"257": 100}}
    [(name, arguments)] = agreed(talks, 200, **start, **extra).calls
    assert (name, arguments["text"] in ("left", "right")) == ("say", True)
