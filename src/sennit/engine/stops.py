"""Finds stop strings in a reply as it grows, at a cost for each character that doesn't grow with the reply."""

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence

from sennit import validation as check

# A special token that a stop string names, and that the reply's text skips, is matched as a mark. Marks are
# surrogates, which neither decoded text nor a stop string can hold.
_MARKS = range(0xD800, 0xE000)
_MARK = re.compile("[\ud800-\udfff]")


class Stops:
    """A request's stop strings, indexed. It never changes, so samples and prompts share one."""

    def __init__(self, stops: Sequence[str], skipped_tokens: Mapping[str, int]) -> None:
        """`skipped_tokens` has the ids of the special tokens that the text leaves out, by their spelling."""
        self.marks: dict[int, str] = {}  # by token
        self.asked = {stop: stop for stop in stops}  # by the form in which each may appear
        if skipped_tokens:
            longest_first = sorted(skipped_tokens, key=len, reverse=True)
            pattern = re.compile("|".join(map(re.escape, longest_first)))
            for stop in stops:
                self.asked[pattern.sub(lambda match: self._mark(skipped_tokens[match[0]]), stop)] = stop
        self._sorted = sorted(self.asked)
        self.by_last_character: dict[str, list[str]] = {}
        for form in self._sorted:
            self.by_last_character.setdefault(form[-1], []).append(form)

    def could_grow_into_one(self, text: str) -> bool:
        index = bisect_left(self._sorted, text + "\0")  # the first that is greater
        return index < len(self._sorted) and self._sorted[index].startswith(text)

    def _mark(self, token: int) -> str:
        if token not in self.marks:
            if len(self.marks) == len(_MARKS):
                raise check.refuse("stop", "too many special tokens", f"at most {len(_MARKS)} different ones")
            self.marks[token] = chr(_MARKS[len(self.marks)])
        return self.marks[token]


class StopFinder:
    """One reply's text, cut at its first stop string. What `push` and `flush` return, joined, is the whole of it."""

    def __init__(self, stops: Stops, *, include_stop: bool) -> None:
        self.found: str | None = None
        self._stops, self._include_stop = stops, include_stop
        self._held = ""  # the end of the text, while it may be the start of a stop string

    def push(self, token: int, piece: str, *, may_stop: bool) -> str:
        """Add a token, whose text is `piece`. Returns the text that is now safe to show."""
        stops = self._stops
        text = self._held + piece + stops.marks.get(token, "")
        if may_stop and (span := self._earliest(text)) is not None:
            self.found, self._held = stops.asked[text[span[0] : span[1]]], ""
            return self._shown(text[: span[0]]) + (self.found if self._include_stop else "")
        start = 0  # no character is passed twice, since those before `start` leave for good
        while start < len(text) and not stops.could_grow_into_one(text[start:]):
            start += 1
        self._held = text[start:]
        return self._shown(text[:start])

    def flush(self) -> str:
        text, self._held = self._held, ""
        return self._shown(text)

    def _earliest(self, text: str) -> tuple[int, int] | None:
        """The span of the first stop string that ends past the held text."""
        spans = [
            (end - len(form), end)
            for end in range(len(self._held) + 1, len(text) + 1)
            for form in self._stops.by_last_character.get(text[end - 1], ())
            if text.endswith(form, 0, end)
        ]
        return min(spans, default=None)

    def _shown(self, text: str) -> str:
        return _MARK.sub("", text) if self._stops.marks else text
