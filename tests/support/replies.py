"""For each format of tool calls: a chat template with its signs, and how a model writes calls in it."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from sennit.chat import CallArguments, CallStart, Content, Reasoning, ToolCall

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


def _glm(calls, gap):
    def argument(key, value):
        text = value if isinstance(value, str) else _dump(value)
        return f"<arg_key>{key}</arg_key>{gap}<arg_value>{text}</arg_value>{gap}"

    return gap.join(
        f"<tool_call>{name}{gap}{''.join(argument(*pair) for pair in arguments.items())}</tool_call>"
        for name, arguments in calls
    )


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) and '<|"|>' not in value else _dump(value)


def deepseek(text):
    """DeepSeek's markers have full-width bars, and SentencePiece's sign for a space."""
    return re.sub(r"<\|([a-z ]+)\|>", lambda match: f"<\uff5c{match[1]}\uff5c>".replace(" ", "\u2581"), text)


def _deepseek(calls, form, separator):
    call = deepseek(f"<|tool call begin|>{form}<|tool call end|>")
    inner = separator.join(call.format(name, _dump(arguments)) for name, arguments in calls)
    return deepseek("<|tool calls begin|>{}<|tool calls end|>").format(inner)


def harmony_call(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{_dump(arguments)}"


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
    "glm_4_5": Dialect("<tool_call><arg_key></arg_key>\n<arg_value>", lambda calls: _glm(calls, "\n")),
    "glm_4_7": Dialect("<tool_call><arg_key></arg_key><arg_value>", lambda calls: _glm(calls, "")),
    "gemma_4": Dialect(
        "<|tool_call>call:",
        lambda calls: "".join(f"<|tool_call>call:{name}{_gemma(value)}<tool_call|>" for name, value in calls),
    ),
    "lfm2": Dialect(
        "<|tool_list_start|>",
        lambda calls: f"<|tool_call_start|>[{', '.join(_python(*call) for call in calls)}]<|tool_call_end|>",
    ),
    "deepseek_3": Dialect(
        deepseek("<|tool calls begin|>```json"),
        lambda calls: _deepseek(calls, "function<|tool sep|>{}\n```json\n{}\n```", "\n"),
    ),
    "deepseek_3_1": Dialect(
        deepseek("<|tool calls begin|>"), lambda calls: _deepseek(calls, "{}<|tool sep|>{}", "")
    ),
    "nemotron_2": Dialect("<TOOLCALL>", lambda calls: f"<TOOLCALL>[{', '.join(_objects(calls))}]</TOOLCALL>"),
}


def tool(name, properties, required=(), **schema):
    parameters = {"type": "object", "properties": properties, "required": list(required), **schema}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def parse(parser, pieces, is_cut_off=True):
    """The reasoning, the content and the calls of a reply."""
    events = [event for piece in pieces for event in parser.push(piece)] + parser.finish(
        is_cut_off=is_cut_off
    )
    calls = [event for event in events if isinstance(event, ToolCall)]
    assert [call.index for call in calls] == list(range(len(calls)))
    assert all(event.text for event in events if isinstance(event, Reasoning | Content | CallArguments))
    for event in events:
        if isinstance(event, CallStart):
            start, streamed = event, ""
        elif isinstance(event, CallArguments):
            streamed += event.text
        elif isinstance(event, ToolCall):
            assert (event.id, event.name, event.arguments) == (start.id, start.name, streamed)
    return (
        "".join(event.text for event in events if isinstance(event, Reasoning)),
        "".join(event.text for event in events if isinstance(event, Content)),
        [(call.name, json.loads(call.arguments.encode())) for call in calls],
    )
