"""Fits a history to what a template demands, with nothing lost. What the template takes stays as it is.

A message's form depends as little as it can on later ones, so that the next turn finds this one in the cache.
Text from a user or a tool never moves into a role whose special tokens are trusted.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, takewhile

from sennit.chat.demands import TemplateDemands
from sennit.chat.parsing import ReplyFormat
from sennit.chat.parsing.syntax import PastCall
from sennit.chat.plain_tools import result_text
from sennit.errors import InvalidArgumentError
from sennit.text.messages import Message

SYSTEM_ROLES = ("system", "developer")
_KNOWN_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")


@dataclass
class _Exchange:
    """A message, and the results that follow it."""

    message: Message | None
    results: list[Message] = field(default_factory=list)


def check_roles(messages: list[Message], demands: TemplateDemands) -> None:
    places = {message["role"]: index for index, message in reversed(list(enumerate(messages)))}
    for role, index in places.items():
        if role not in _KNOWN_ROLES and demands.is_testable and not demands.shows_role(role):
            raise InvalidArgumentError(
                f"messages[{index}].role is {role!r:.60}, which the chat template doesn't show; "
                f"expected one of {', '.join(_KNOWN_ROLES)}",
                "messages",
            )


def fit_history(
    messages: list[Message], demands: TemplateDemands, reply_format: ReplyFormat, *, is_last_open: bool
) -> list[Message]:
    """`messages` are clean, and may be changed. With `is_last_open` the model continues the last one."""
    if not demands.is_testable:
        return messages
    if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
        messages = list(_CallFitter(demands, reply_format).fit(messages))
    messages = _fit_order(_fit_system(messages, demands), demands)
    for message in messages[:-1] if is_last_open else messages:
        if message["role"] == "assistant" and not message["content"] and "tool_calls" not in message:
            message["content"] = demands.empty_text
    return messages


class _CallFitter:
    """Calls and results become text if the template doesn't show them, or has no format that is known."""

    def __init__(self, demands: TemplateDemands, reply_format: ReplyFormat) -> None:
        self._demands, self._syntax = demands, reply_format.syntax
        self._shows_calls = reply_format.is_native and demands.shows_calls
        self._shows_results = reply_format.is_native and demands.shows_results
        self._num_calls = 0
        self._ids: dict[str | None, str] = {}  # from the client's to the template's

    def fit(self, messages: list[Message]) -> Iterator[Message]:
        exchanges = [_Exchange(None)]
        for message in messages:
            if message["role"] == "tool":
                exchanges[-1].results.append(message)
            else:
                exchanges.append(_Exchange(message))
        for exchange in exchanges:
            head, lone = exchange.message, exchange.results
            if head is not None and "tool_calls" in head:
                calls = self._past_calls(head.pop("tool_calls"))
                answers, lone = _pair(calls, exchange.results)
                yield from self._turns(head, calls, answers)
            elif head is not None:
                yield head
            yield from self._lone_results(lone)

    def _past_calls(self, calls: list[Message]) -> list[PastCall]:
        """A template that shows no ids makes its own, from a call's place in its message."""
        first = self._num_calls if self._demands.shows_call_ids else 0
        self._num_calls += len(calls)
        functions = [call.get("function", call) for call in calls]
        return [
            PastCall(_given_id(call, "id"), function["name"], function["arguments"], number)
            for number, (call, function) in enumerate(zip(calls, functions, strict=True), first)
        ]

    def _turns(
        self, message: Message, calls: list[PastCall], answers: list[Message | None]
    ) -> Iterator[Message]:
        for call, answer in zip(calls, answers, strict=True):
            self._ids[call.id] = self._syntax.call_id(call)
            if answer is not None:
                answer["tool_call_id"] = self._ids[call.id]
                if not self._shows_results:
                    answer["name"] = call.name
        if not self._shows_calls:
            yield {**message, "content": _paragraphs([message["content"], self._syntax.write(calls)], "\n")}
            yield from _as_shown(answers, is_shown=self._shows_results)
            return
        if message["content"] and not self._demands.shows_text_with_calls:
            yield {"role": message["role"], "content": message["content"]}
            message["content"] = ""
        size = len(calls) if len(calls) == 1 or self._demands.shows_parallel_calls else 1
        for start in range(0, len(calls), size):
            yield {**message, "tool_calls": [self._as_json(call) for call in calls[start : start + size]]}
            yield from _as_shown(answers[start : start + size], is_shown=self._shows_results)
            message = {"role": message["role"], "content": ""}

    def _as_json(self, call: PastCall) -> Message:
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": self._syntax.call_id(call), "type": "function", "function": function}

    def _lone_results(self, results: list[Message]) -> Iterable[Message]:
        for result in results:
            given = _given_id(result, "tool_call_id")
            unknown = PastCall(given, str(result.get("name", "unknown")), {}, self._num_calls)
            result["tool_call_id"] = self._ids.get(given) or self._syntax.call_id(unknown)
        is_shown = not results or (self._shows_results and self._demands.shows_lone_results)
        return _as_shown(results, is_shown=is_shown)


def _as_shown(results: Iterable[Message | None], *, is_shown: bool) -> list[Message]:
    found = list(filter(None, results))
    return found if is_shown or not found else [{"role": "user", "content": result_text(found)}]


def _given_id(fields: Message, key: str) -> str | None:
    return str(fields[key]) if fields.get(key) is not None else None


def _pair(calls: list[PastCall], results: list[Message]) -> tuple[list[Message | None], list[Message]]:
    """Each call's result, and those left over. Most templates link the two by their order alone."""
    places: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for index, call in enumerate(calls):
        places[call.id].append(index)
    answers: list[Message | None] = [None] * len(calls)
    others: deque[Message] = deque()
    for result in results:
        if waiting := places[_given_id(result, "tool_call_id")]:
            answers[waiting.popleft()] = result
        else:
            others.append(result)
    return [answer or (others.popleft() if others else None) for answer in answers], list(others)


def _fit_system(messages: list[Message], demands: TemplateDemands) -> list[Message]:
    """A late instruction stays in its place, as the user's if it must be."""
    for message in messages:
        if message["role"] == "developer" and not demands.shows_developer:
            message["role"] = "system"
    leading = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    rest = messages[len(leading) :]
    for message in rest:
        if message["role"] in SYSTEM_ROLES and not demands.shows_late_system:
            message["role"] = "user"
    if len(leading) > 1 and not demands.shows_several_systems:
        leading = [_merged(leading)]
    if not leading:
        return rest
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if not demands.shows_system:
        place = 0 if users[:1] == [0] else None
    elif rest and rest[-1]["role"] != "user" and not demands.always_shows_system:
        place = users[-1] if users else None  # where the template had it in the last prompt
    else:
        return leading + rest
    if place is None:
        return [{**_merged(leading), "role": "user"}, *rest]
    rest[place]["content"] = _merged([*leading, rest[place]])["content"]
    return rest


def _fit_order(messages: list[Message], demands: TemplateDemands) -> list[Message]:
    roles = [message["role"] for message in messages]
    start = len(list(takewhile(SYSTEM_ROLES.__contains__, roles)))
    is_users_first = roles[start : start + 1] not in (["assistant"], ["tool"])
    if ("user" not in roles and demands.needs_user) or not (is_users_first or demands.takes_assistant_first):
        messages.insert(start, {"role": "user", "content": ""})
    return messages if demands.takes_repeated_roles else list(_alternating(messages))


def _alternating(messages: list[Message]) -> Iterator[Message]:
    """Templates that insist on this leave calls and results out of their count."""

    def speaker(message: Message) -> str | None:
        is_counted = message["role"] in ("user", "assistant") and "tool_calls" not in message
        return str(message["role"]) if is_counted else None

    last = None
    for role, run in groupby(messages, speaker):
        if role is None:
            yield from run
            continue
        if role == last:
            yield {"role": "assistant" if role == "user" else "user", "content": ""}
        yield _merged(list(run))
        last = role


def _merged(messages: list[Message]) -> Message:
    merged = {key: value for message in reversed(messages) for key, value in message.items()}
    return merged | {"content": _paragraphs(message["content"] for message in messages)}


def _paragraphs(texts: Iterable[str], separator: str = "\n\n") -> str:
    return separator.join(filter(None, texts))
