"""Tools, calls and their results as plain text, for a chat template with no known format for them."""

import json

from sennit.server.wire import Json
from sennit.text.messages import clean_messages, clean_tools

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and arguments like this:
<tool_call>
{{"name": "NAME", "arguments": {{"PARAMETER": VALUE}}}}
</tool_call>
Its result comes back in <tool_response> tags. If you need no function, just answer."""


def spell_out_tools(messages: list[Json], tools: list[Json] | None) -> list[Json]:
    """The chat with no role and no field that such a template would drop or refuse."""
    if not tools and not any(m.get("role") == "tool" or m.get("tool_calls") for m in messages):
        return messages
    chat: list[Json] = []
    follows_result = False
    for message in clean_messages(messages):
        if is_result := message["role"] == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        calls = map(_call_text, message.pop("tool_calls", ()))
        message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        if follows_result and message["role"] == "user":  # some templates insist that the roles alternate
            chat[-1]["content"] += f"\n{message['content']}"
        else:
            chat.append(message)
        follows_result = is_result
    if schemas := clean_tools(tools):
        # Not every template takes a system message, so none is added.
        first, text = chat[0], _INSTRUCTIONS.format(tools="\n".join(_json(x["function"]) for x in schemas))
        parts = (text, first["content"]) if first["role"] == "user" else (first["content"], text)
        first["content"] = "\n\n".join(parts)
    return chat


def _call_text(call: Json) -> str:
    function = call.get("function", call)
    return f"<tool_call>\n{_json({key: function[key] for key in ('name', 'arguments')})}\n</tool_call>"


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
