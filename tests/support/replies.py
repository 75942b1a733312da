"""For each format of tool calls: a chat template with its signs, and how a model writes calls in it."""

import json
from collections.abc import Callable
from typing import NamedTuple

from sennit.server.parsing import Content, Reasoning, ToolCall

THINKS = "{{ message.content.split('</think>')[-1] }}"


class Dialect(NamedTuple):
    template: str
    write: Callable[[list[tuple[str, dict]]], str]


def _dump(value):
    return json.dumps(value, ensure_ascii=False)


def _objects(calls, key="arguments"):
    return [_dump({"name": name, key: arguments}) for name, arguments in calls]


def _tagged(bodies):
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def _xml(name, arguments):
    texts = {key: value if isinstance(value, str) else _dump(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<function={name}>\n{parameters}</function>"


def _python(name, arguments):
    return f"{name}({', '.join(f'{key}={_dump(value)}' for key, value in arguments.items())})"


def _kimi(calls):
    inner = "".join(
        f"<|tool_call_begin|>functions.{name}:{i}<|tool_call_argument_begin|>{_dump(arguments)}<|tool_call_end|>"
        for i, (name, arguments) in enumerate(calls)
    )
    return f"<|tool_calls_section_begin|>{inner}<|tool_calls_section_end|>"


DIALECTS = {
    "tags": Dialect("<tool_call>{{ call | tojson }}</tool_call>", lambda calls: _tagged(_objects(calls))),
    "xml": Dialect(
        "<tool_call><function={{ call.name }}>", lambda calls: _tagged(_xml(*call) for call in calls)
    ),
    "llama": Dialect(
        r'{{ "ipython" }}{{ "{\"parameters\": " }}', lambda calls: "; ".join(_objects(calls, "parameters"))
    ),
    "pythonic": Dialect(
        "Answer as [func_name1(a=1)]", lambda calls: f"[{', '.join(_python(*call) for call in calls)}]"
    ),
    "mistral_array": Dialect(
        "[TOOL_CALLS] [{{ calls }}]", lambda calls: f"[TOOL_CALLS] [{', '.join(_objects(calls))}]"
    ),
    "mistral_args": Dialect(
        "[TOOL_CALLS]{{ name }}[ARGS]",
        lambda calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{_dump(value)}" for name, value in calls),
    ),
    "mistral_ids": Dialect(
        "[TOOL_CALLS]{{ name }}[CALL_ID]{{ id }}[ARGS]",
        lambda calls: "".join(f"[TOOL_CALLS]{n}[CALL_ID]a1B2c3D4e[ARGS]{_dump(value)}" for n, value in calls),
    ),
    "granite_3": Dialect(
        "<|start_of_role|><|tool_call|>", lambda calls: f"<|tool_call|>[{', '.join(_objects(calls))}]"
    ),
    "kimi": Dialect("<|tool_calls_section_begin|>{{ calls }}", _kimi),
}


def tool(name, properties, required=(), **schema):
    parameters = {"type": "object", "properties": properties, "required": list(required), **schema}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def parse(parser, pieces):
    """The reasoning, the content and the calls of a reply."""
    events = [event for piece in pieces for event in parser.push(piece)] + parser.finish()
    calls = [event for event in events if isinstance(event, ToolCall)]
    assert [call.index for call in calls] == list(range(len(calls)))
    assert all(event.text for event in events if not isinstance(event, ToolCall))
    return (
        "".join(event.text for event in events if isinstance(event, Reasoning)),
        "".join(event.text for event in events if isinstance(event, Content)),
        [(call.name, json.loads(call.arguments_json_text.encode())) for call in calls],
    )
