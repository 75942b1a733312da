"""The three ways to ask for a chat's next turn, through the official clients and checked against their types."""

import functools
import json
from typing import NamedTuple

import anthropic.types
import openai.types.responses
from pydantic import TypeAdapter

from tests.server.harness import MODEL, named_events

PARAMETERS = {
    "type": "object",
    "properties": {"text": {"type": "string"}},
    "required": ["text"],
    "additionalProperties": False,
}
SAY = {"name": "say", "description": "Says it.", "parameters": PARAMETERS}
_adapter = functools.cache(TypeAdapter)


class Reply(NamedTuple):
    reasoning: str
    text: str
    calls: list  # of a name and arguments
    is_cut_off: bool
    num_prompt_tokens: int
    num_reply_tokens: int


def call_text(text, name="say"):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': {'text': text}})}\n</tool_call>"


def typed(kind, value):
    """The clients themselves check nothing."""
    return _adapter(kind).validate_python(value, strict=True)


def response_events(response):
    found = named_events(response)
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    return [typed(openai.types.responses.ResponseStreamEvent, event) for event in found]


def message_events(response):
    found = [event for event in named_events(response) if event["type"] != "ping"]
    return [typed(anthropic.types.RawMessageStreamEvent, event) for event in found]


class Talk:
    """A conversation, kept as an agent keeps it: each reply goes back as it came, and each call gets a result."""

    def __init__(self, server, system, functions, *, stream):
        self.server, self.system, self.functions, self.stream = server, system, functions, stream
        self.history = []
        self.num_cached_tokens = 0

    def tell(self, text):
        self.history.append({"role": "user", "content": text})


class ChatTalk(Talk):
    def ask(self, max_tokens, **extra):
        completions = self.server.client.chat.completions
        options = {
            "model": MODEL,
            "messages": [{"role": "system", "content": self.system}, *self.history],
            "tools": [{"type": "function", "function": function} for function in self.functions],
            "max_tokens": max_tokens,
            "extra_body": extra,
        }
        if self.stream:
            chunks = list(completions.create(**options, stream=True, stream_options={"include_usage": True}))
            choices, usage = [chunk.choices[0] for chunk in chunks[:-1]], chunks[-1].usage
            parts = [choice.delta.to_dict() for choice in choices]
        else:
            whole = completions.create(**options)
            choices, usage, parts = whole.choices, whole.usage, [whole.choices[0].message.to_dict()]
        reasoning, text = ("".join(x.get(key) or "" for x in parts) for key in ("reasoning", "content"))
        calls = [call for part in parts for call in part.get("tool_calls") or ()]
        self.history += [
            {"role": "assistant", "reasoning": reasoning or None, "content": text, "tool_calls": calls},
            *({"role": "tool", "tool_call_id": call["id"], "content": "done"} for call in calls),
        ]
        self.num_cached_tokens = usage.prompt_tokens_details.cached_tokens
        return Reply(
            reasoning,
            text,
            [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls],
            choices[-1].finish_reason == "length",
            usage.prompt_tokens,
            usage.completion_tokens,
        )


class ResponsesTalk(Talk):
    def ask(self, max_tokens, **extra):
        responses = self.server.client.responses
        options = {
            "model": MODEL,
            "instructions": self.system,
            "tools": [{"type": "function", **function} for function in self.functions],
            "max_output_tokens": max_tokens,
            "extra_body": extra,
            **self._input(),
        }
        if self.stream:
            *earlier, last = responses.create(**options, stream=True)
            response = last.response
            done = [event.item for event in earlier if event.type == "response.output_item.done"]
            assert done == response.output
            for item in done:
                deltas = [x.delta for x in earlier if x.type.endswith(".delta") and x.item_id == item.id]
                assert "".join(deltas) == (
                    item.arguments if item.type == "function_call" else item.content[0].text
                )
        else:
            response = responses.create(**options)
        typed(openai.types.responses.Response, response.to_dict())
        calls = [x for x in response.output if x.type == "function_call" and x.status == "completed"]
        self._keep(response)
        self.history += [
            {"type": "function_call_output", "call_id": x.call_id, "output": "done"} for x in calls
        ]
        self.num_cached_tokens = response.usage.input_tokens_details.cached_tokens
        return Reply(
            "".join(item.content[0].text for item in response.output if item.type == "reasoning"),
            response.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            response.status == "incomplete",
            response.usage.input_tokens,
            response.usage.output_tokens,
        )

    def _input(self):
        return {"input": self.history, "store": False}

    def _keep(self, response):
        self.history += response.output


class StoredTalk(ResponsesTalk):
    """The server keeps the history."""

    _previous_id = None

    def _input(self):
        return {"input": self.history, "previous_response_id": self._previous_id}

    def _keep(self, response):
        self.history, self._previous_id = [], response.id


class MessagesTalk(Talk):
    def ask(self, max_tokens, **extra):
        messages = self.server.anthropic.messages
        options = {
            "model": MODEL,
            "system": self.system,
            "messages": self.history,
            "tools": list(map(anthropic_tool, self.functions)),
            "max_tokens": max_tokens,
            "extra_body": extra,
        }
        if self.stream:
            with messages.stream(**options) as stream:
                message = stream.get_final_message()
        else:
            message = typed(anthropic.types.Message, messages.create(**options).to_dict())
        calls = [block for block in message.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "done"} for call in calls]
        self.history.append({"role": "assistant", "content": message.content})
        if results:
            self.tell(results)
        self.num_cached_tokens = message.usage.cache_read_input_tokens
        return Reply(
            "".join(block.thinking for block in message.content if block.type == "thinking"),
            "".join(block.text for block in message.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            message.stop_reason == "max_tokens",
            message.usage.input_tokens + self.num_cached_tokens,
            message.usage.output_tokens,
        )


def anthropic_tool(function):
    return {"input_schema" if key == "parameters" else key: value for key, value in function.items()}


def every_talk(server, system="Be brief.", functions=(SAY,)):
    kinds = (ChatTalk, ResponsesTalk, StoredTalk, MessagesTalk)
    return [kind(server, system, functions, stream=stream) for kind in kinds for stream in (False, True)]
