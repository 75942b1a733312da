"""Templates with the demands of real ones, and histories that clients may send."""

import itertools
import json

from sennit.chat import Conversation, render
from sennit.engine.tokenizing import BoundedTokenizer
from sennit.errors import InvalidArgumentError
from tests.support.replies import tool

TOOLS = [
    tool("find", {"word": {"type": "string"}, "limit": {"type": "integer"}}),
    {"type": "function", "function": {"name": "wait"}},
]
# Each is a condition on the message `m`, under which the template raises an error.
REFUSALS = {
    "no system": "m.role == 'system'",
    "one system": "m.role == 'system' and not loop.first",
    "known roles": "m.role not in ('system', 'user', 'assistant', 'tool')",
    "a user": "'user' not in messages | map(attribute='role')",
    "alternation": "is_counted and (m.role == 'user') != (count.turns is odd)",
    "no empty reply": "m.role == 'assistant' and not m.content and not m.tool_calls",
    "one call": "m.tool_calls | length > 1",
    "result after call": "m.role == 'tool' and (loop.first or not (loop.previtem.tool_calls or loop.previtem.role == 'tool'))",
    "no results": "m.role == 'tool'",
    "descriptions": "tools and tools | rejectattr('function.description', 'defined') | list",
}
OMISSIONS = ("calls", "text beside calls", "later calls", "late system", "tools", "ids")
DEMANDS = (*REFUSALS, *OMISSIONS)


def template(signs, demands=()):
    """It refuses or drops what `demands` names. `signs` tell its format of calls."""
    refusal = " or ".join(f"({REFUSALS[name]})" for name in demands if name in REFUSALS) or "false"
    drops = [name for name in demands if name in OMISSIONS]
    return f"{{# {signs} #}}{{% set drops = {drops} %}}" + _BODY.replace("REFUSAL", refusal)


_BODY = """{% set count = namespace(turns=0) %}
{%- if tools and 'tools' not in drops %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}
{%- set is_counted = m.role in ('user', 'assistant') and not m.tool_calls %}
{%- set count.turns = count.turns + is_counted %}
{%- if REFUSAL %}{{ raise_exception('not that') }}{% endif %}
{%- if not ('late system' in drops and m.role == 'system' and not loop.first) %}<|turn|>{{ m.role }}:
{%- if m.role == 'tool' and 'ids' not in drops %}#{{ m.tool_call_id }} {% endif %}
{%- if not (m.tool_calls and 'text beside calls' in drops) %}{{ m.content }}{% endif %}
{%- for call in m.tool_calls if 'calls' not in drops %}
{%- if loop.first or 'later calls' not in drops %}
{%- if 'ids' not in drops %}#{{ call.id }} {% endif %}{{ call.function.name }}{{ call.function.arguments | tojson }}
{%- endif %}{% endfor %}</s>{% endif %}{% endfor %}
{%- if add_generation_prompt %}<|turn|>assistant:{% endif %}"""


def rendered(tokenizer, messages, **options):
    bounded = BoundedTokenizer(tokenizer, 1 << 20, InvalidArgumentError)
    return render(bounded, Conversation(messages=messages, **options))


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*calls, content=None):
    """Each call is an id and arguments."""
    written = [
        {"id": id_, "type": "function", "function": {"name": "find", "arguments": arguments}}
        for id_, arguments in calls
    ]
    return say("assistant", content, tool_calls=written)


def random_history(rng):
    """Messages in any order, and the words that they hold."""
    words, ids, messages = [], (f"call_{number}" for number in itertools.count()), []

    def word():
        words.append(f"w{len(words)}w")
        return words[-1]

    def content():
        return word() if rng.random() < 0.8 else [{"type": "text", "text": word()} for _ in range(2)]

    def arguments():
        text = json.dumps({"word": word()})
        return rng.choice([text, text, json.loads(text), text[:-2], json.dumps(text), f"[{text}]"])

    for _ in range(rng.randint(1, 7)):
        role = rng.choice(["system", "developer", "tool", "empty", *["user", "assistant", "calls"] * 2])
        if role == "calls":
            calls = [
                (rng.choice([next(ids), next(ids), "same", None]), arguments())
                for _ in range(rng.randint(1, 3))
            ]
            messages.append(calling(*calls, content=rng.choice([content, lambda: None])()))
            messages[-1]["reasoning_content"] = rng.choice([None, "Hm."])
            answered = rng.sample(calls, len(calls) - (rng.random() < 0.2))
            messages += [say("tool", content(), tool_call_id=id_) for id_, _ in answered]
        else:
            messages.append(say("assistant", None) if role == "empty" else say(role, content()))
    return messages, words
