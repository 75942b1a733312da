"""What a chat template can show, found by rendering small histories and looking for their words."""

import re
from functools import cached_property, lru_cache
from typing import Any

from sennit.errors import InvalidArgumentError
from sennit.text.messages import Message

_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "Any."}},
    "required": ["key"],
}
_TOOL_NAME = "probed_tool"
_TOOL = {
    "type": "function",
    "function": {"name": _TOOL_NAME, "description": "Any.", "parameters": _PARAMETERS},
}


class TemplateDemands:
    """Each question is put to the template once. A template that refuses a history doesn't show it."""

    def __init__(self, source: str, *, has_tools: bool) -> None:
        self._source = source
        self._tools = [_TOOL] if has_tools else None

    @cached_property
    def is_testable(self) -> bool:
        """False for a template that wants more than a chat, such as a variable of its own."""
        return self._shows("user") or self._shows("system user")

    @cached_property
    def shows_tools(self) -> bool:
        return self._lists(_TOOL)

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Those with no wrapper, description or parameters."""
        return self._lists({"name": _TOOL_NAME})

    @cached_property
    def part_separator(self) -> str:
        """What the template puts between text parts, or a line break if it takes only strings."""
        parts = [{"type": "text", "text": _word(index)} for index in range(2)]
        text = self._render([{"role": "user", "content": parts}], self._tools)
        match = re.search(rf"{_word(0)}(\s*){_word(1)}", text)
        return match[1] if match else "\n"

    @cached_property
    def shows_developer(self) -> bool:
        """A template that prints any role's name may not know this one."""
        return "developer" in self._source and self._shows("developer user")

    @cached_property
    def shows_system(self) -> bool:
        return self._shows("system user")

    @cached_property
    def always_shows_system(self) -> bool:
        """Mistral's older templates show it only in a user's turn that ends the chat."""
        return self._shows("system user assistant")

    @cached_property
    def shows_several_systems(self) -> bool:
        return self._shows("system system user")

    @cached_property
    def shows_late_system(self) -> bool:
        return self._shows("system user system assistant system user")

    @cached_property
    def takes_assistant_first(self) -> bool:
        """With tools, Llama's template takes any first message for the user's."""
        as_given, as_users = (self._render(_history(f"{x} user"), self._tools) for x in ("assistant", "user"))
        return self._shows("assistant user") and as_given != as_users

    @cached_property
    def needs_user(self) -> bool:
        text = self._render(_history("system"), self._tools)
        return _word(0) not in text or (self._tools is not None and _TOOL_NAME not in text)

    @cached_property
    def takes_repeated_roles(self) -> bool:
        return self._shows("user user assistant assistant user")

    @cached_property
    def empty_text(self) -> str:
        """The least that an assistant's message may hold."""
        first, empty, last = _history("user assistant user")
        return "" if self._render([first, {**empty, "content": ""}, last], self._tools) else " "

    @cached_property
    def shows_calls(self) -> bool:
        return self._shows("user call tool") and self._shows("user call tool call tool assistant user")

    @cached_property
    def shows_results(self) -> bool:
        """After a call, which is the assistant's text if the template shows none."""
        call = "call" if self.shows_calls else "assistant"
        return self._shows(f"user {call} tool {call} tool")

    @cached_property
    def shows_lone_results(self) -> bool:
        """Those that don't follow their call."""
        return self._shows("user assistant tool user tool")

    @cached_property
    def shows_parallel_calls(self) -> bool:
        history = _history("user call call tool tool")
        history[1]["tool_calls"] += history.pop(2)["tool_calls"]
        text = self._render(history, self._tools)
        return all(_word(index) in text for index in range(5))

    @cached_property
    def shows_text_with_calls(self) -> bool:
        """Before their results, beside reasoning, and still after later turns."""
        history = _history("user call tool assistant user")
        history[1] |= {"content": _word(5), "reasoning_content": "Hm.", "thinking": "Hm."}
        text = self._render(history, self._tools)
        return _word(1) in text and 0 <= text.find(_word(5)) < text.find(_word(2))

    @cached_property
    def shows_call_ids(self) -> bool:
        return _id(1) in self._render(_history("user call"), self._tools)

    def shows_role(self, role: str) -> bool:
        is_named = f"'{role}'" in self._source or f'"{role}"' in self._source
        return self._shows_beside_user(role) if is_named else self._shows_any_role

    @cached_property
    def _shows_any_role(self) -> bool:
        return self._shows_beside_user("stranger")

    def _shows_beside_user(self, role: str) -> bool:
        user, other = _history("user user")
        other["role"] = role
        return any(_word(1) in self._render(chat, self._tools) for chat in ([user, other], [other, user]))

    def _lists(self, tool: dict[str, Any]) -> bool:
        return _TOOL_NAME in self._render(_history("user"), [tool])

    def _shows(self, roles: str) -> bool:
        history = _history(roles)
        text = self._render(history, self._tools)
        return all(_word(index) in text for index in range(len(history)))

    def _render(self, history: list[Message], tools: list[Any] | None) -> str:
        from sennit.text.template import render  # plain prompts don't pay for importing Jinja

        variables = {"bos_token": "", "eos_token": "", "documents": None, "add_generation_prompt": True}
        try:
            return render(self._source, {**variables, "messages": history, "tools": tools})
        except InvalidArgumentError:
            return ""


@lru_cache(maxsize=16)
def demands_of(source: str, *, has_tools: bool) -> TemplateDemands:
    return TemplateDemands(source, has_tools=has_tools)


def _history(roles: str) -> list[Message]:
    """Each message holds a word of its own. A "call" is the assistant's, and has it as an argument."""
    history: list[Message] = []
    unanswered: list[str] = []
    for index, role in enumerate(roles.split()):
        message: Message = {"role": role, "content": _word(index)}
        if role == "call":
            function = {"name": _TOOL_NAME, "arguments": {"key": _word(index)}}
            call = {"id": _id(index), "type": "function", "function": function}
            message = {"role": "assistant", "content": "", "tool_calls": [call]}
            unanswered.append(_id(index))
        elif role == "tool":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else _id(index)
        history.append(message)
    return history


def _word(index: int) -> str:
    return f"probe{index}word"


def _id(index: int) -> str:
    return f"probeid{index:02}"
