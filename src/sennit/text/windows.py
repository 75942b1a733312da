"""Tokenizes long text a window at a time, with the ids that the whole text has.

A tokenizer takes hundreds of bytes for each token, and can't be interrupted. So it gets overlapping windows. Each
starts at a seam of the one before, and the two are joined where they agree, away from the ends of both.

A seam is a word's end: splitting patterns don't look back, and words are encoded apart. In BPE that splits no
words, any token's end will do, since a row of tokens is BPE's own if each pair of neighbours is. No seam follows
white space, which a later line break or added token may claim from any distance.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile

import tokenizers

from sennit.errors import InvalidArgumentError

WINDOW_CHARACTERS = 1 << 13
MAX_WINDOW_CHARACTERS = 1 << 20  # a window grows until it has seams
_LARGE_WINDOW_CHARACTERS = 1 << 15
_MARGIN_CHARACTERS = 64  # beyond the longest added token
_TOKENS_PER_CUT = 64  # more than cutting a word or an added token in two can add

# It is told that the text has at least so many tokens, and raises to end the work.
Watch = Callable[[int], None]


def unwatched(num_tokens: int) -> None:
    """Lets any text pass."""


class _Window:
    def __init__(self, encoding: tokenizers.Encoding, text: str, start: int, *, splits_words: bool) -> None:
        self.text, self.start, self.stop = text, start, start + len(text)
        self.ids: list[int] = encoding.ids
        self._encoding, self._splits_words = encoding, splits_words

    def seams(self, indices: Iterable[int]) -> Iterator[tuple[int, int]]:
        """For each of these tokens that follows a seam, the seam's place in the whole text, and the index."""
        word = self._encoding.token_to_word
        for index in indices:
            if self._splits_words and word(index - 1) == word(index):
                continue
            end = self._span(index - 1)[1]
            if 0 < end <= self._span(index)[0] and not self.text[end - 1].isspace():
                yield self.start + end, index

    def count_by(self, position: int, part: slice) -> int:
        """How many tokens of `part` end by that character of the whole text."""
        indices = range(len(self.ids))[part]
        if not self.start <= position < self.stop:
            return len(indices) * (position >= self.stop)
        return sum(self.start + self._span(index)[1] <= position for index in indices)

    def _span(self, index: int) -> tuple[int, int]:
        """A list of all the spans would take 120 bytes a token. BOS and EOS have none."""
        return self._encoding.token_to_chars(index) or (0, 0)


class WindowEncoder:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend

    def encode(
        self, text: str, watch: Watch, *, add_special_tokens: bool = False, positions: Sequence[int] = ()
    ) -> tuple[list[int], list[int]]:
        """The ids, and how many of them end by each of the character `positions`."""
        if len(text) <= WINDOW_CHARACTERS and not positions:
            return self._ids(text, add_special_tokens=add_special_tokens), []
        ids, counts = [], [0] * len(positions)
        for window, part in self._parts(text, watch, add_special_tokens=add_special_tokens, reads_all=True):
            ids += window.ids[part]
            for at, position in enumerate(positions):
                counts[at] += window.count_by(position, part)
        return ids, counts

    def leading(self, text: str, count: int, watch: Watch) -> list[int]:
        """All of a text's ids, or more than `count` of its first. It reads no window that it doesn't need."""
        if len(text) <= WINDOW_CHARACTERS:
            return self._ids(text)
        ids: list[int] = []
        for window, part in self._parts(text, watch, add_special_tokens=False):
            ids += window.ids[part]
            if len(ids) > count:
                break
        return ids

    def _parts(
        self, text: str, watch: Watch, *, add_special_tokens: bool, reads_all: bool = False
    ) -> Iterator[tuple[_Window, slice]]:
        """Each window, with the part of its tokens that counts. Only the first and last keep BOS and EOS."""

        def read(start: int, stop: int) -> _Window:
            if len(piece := text[start:stop]) > MAX_WINDOW_CHARACTERS:
                raise InvalidArgumentError(
                    f"the text has hardly a break between words in the {MAX_WINDOW_CHARACTERS} characters "
                    f"from character {start}, which is the limit; shorten its longest words"
                )
            [encoding] = self._backend.encode_batch([piece], add_special_tokens=add_special_tokens)
            return _Window(encoding, piece, start, splits_words=self._splits_words)

        window, first, num_given = read(0, WINDOW_CHARACTERS), 0, 0
        is_count_due = reads_all
        while window.stop < len(text):
            num_tokens = num_given + len(window.ids) - first - _TOKENS_PER_CUT
            watch(num_tokens)
            if overlap := self._overlap(window, first):
                (restart, _), (left, cut), (right, end) = overlap
                following = read(restart, window.stop + WINDOW_CHARACTERS)
                if (resumed := _find(following, left, right, window.ids[cut:end])) is not None:
                    yield window, slice(first, cut)
                    window, first, num_given = following, resumed, num_given + cut - first
                    continue
            # What a larger window adds is counted cheaply first, and so is all the rest before a very large one.
            start, stop = window.start, window.stop + len(window.text)
            counted_stop = min(stop, len(text))
            if is_count_due and stop - start > _LARGE_WINDOW_CHARACTERS:
                counted_stop, is_count_due = len(text), False
            for at in range(window.stop, counted_stop, WINDOW_CHARACTERS):
                num_tokens += len(self._ids(text[at : at + WINDOW_CHARACTERS])) - _TOKENS_PER_CUT
                watch(num_tokens)
            del window  # or both would be in memory
            window = read(start, stop)
        yield window, slice(first, None)

    def _overlap(self, window: _Window, first: int) -> list[tuple[int, int]] | None:
        """Three seams past token `first`, a margin apart from each other and from the window's last."""
        found: list[tuple[int, int]] = []
        for seam in window.seams(range(len(window.ids) - 1, first, -1)):
            if not found or seam[0] + self._margin <= found[0][0]:
                found.insert(0, seam)
                if len(found) == 4:
                    return found[:3]
        return None

    def _ids(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        # The batch forms are the ones that release the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    @cached_property
    def _margin(self) -> int:
        added = self._backend.get_added_tokens_decoder().values()
        return _MARGIN_CHARACTERS + max((len(token.content) for token in added), default=0)

    @cached_property
    def _splits_words(self) -> bool:
        if not isinstance(self._backend.model, tokenizers.models.BPE):
            return True
        if (splitter := self._backend.pre_tokenizer) is None:
            return False
        settings = json.loads(splitter.__getstate__())
        return bool(settings["type"] != "Metaspace" or settings["split"])


def _find(window: _Window, left: int, right: int, ids: list[int]) -> int | None:
    """Where `ids` begin, if they are the window's tokens between seams at the places `left` and `right`."""
    seams = dict(takewhile(lambda seam: seam[0] <= right, window.seams(range(1, len(window.ids)))))
    if left in seams and right in seams and window.ids[seams[left] : seams[right]] == ids:
        return seams[left]
    return None
