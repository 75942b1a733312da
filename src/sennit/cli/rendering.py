"""A reply on a terminal as it grows: Markdown, with the reasoning set apart."""

import re
import time
import unicodedata
from collections.abc import Iterable
from typing import Self

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.markdown import Markdown, TableElement
from rich.padding import Padding
from rich.segment import SegmentLines
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

# Only the terminal's own colours, and no background, so that light and dark ones both work.
THEME = Theme({"markdown.code": "cyan", "markdown.code_block": "none"})

# With HTML on, rich would show nothing of it. With references on, their definitions would vanish.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"]).disable("reference")
# What Markdown would take for markup, and so change: 2*3*4, x**2, __init__ and LaTeX's \(x\).
_LITERAL = re.compile(r"(?<=[A-Za-z\d)\]])\*\*?(?=[A-Za-z\d(\[])|__[a-z_]+__|\\[()\[\]{}\\,;!]")
_CONTROLS = {
    code: "\N{REPLACEMENT CHARACTER}"
    for code in range(0xA0)
    if unicodedata.category(chr(code)) == "Cc" and chr(code) not in "\n\t"
} | {ord("\r"): ""}
_FRAME_SECONDS = 0.08
_REST_FACTOR = 20  # drawing holds the GIL and a core, so it rests this many times as long as it took


def printable(text: str) -> str:
    """Without control characters, which could move the cursor or set the clipboard."""
    return text.translate(_CONTROLS)


def _take_literal(state: StateInline, silent: bool) -> bool:
    if (match := _LITERAL.match(state.src, state.pos, state.posMax)) is None:
        return False
    if not silent:
        state.pending += match[0]
    state.pos = match.end()
    return True


_PARSER.inline.ruler.before("escape", "literal", _take_literal)


class _Table(TableElement):
    """A word that is wider than its column is folded. By default its end is cut off."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


def _markdown(text: str) -> Markdown:
    markdown = Markdown("", code_theme="ansi_light", hyperlinks=False)
    markdown.elements = Markdown.elements | {"table_open": _Table}  # type: ignore[misc]
    markdown.parsed = _PARSER.parse(text)
    _keep_everything(markdown.parsed)
    return markdown


def _keep_everything(tokens: Iterable[Token]) -> None:
    """Line breaks stay, as in a poem, and an image shows as its source. An entity may spell a control character."""
    for token in tokens:
        if token.type == "softbreak":
            token.type = "hardbreak"
        elif token.type == "image":
            token.type, token.content, token.children = (
                "text",
                f"![{token.content}]({token.attrs['src']})",
                None,
            )
        token.content = printable(token.content)
        _keep_everything(token.children or ())


class ReplyView:
    """Finished blocks are printed once. Only the last is redrawn, so a reply can be longer than the screen."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(Text("…", "dim"), console=console, auto_refresh=False, transient=True)
        self._text, self._is_reasoning = "", False  # what isn't printed yet
        self._has_printed = False
        self._next_frame_time = 0.0

    def __enter__(self) -> Self:
        self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._live.update("")
        self._live.stop()
        self._print(len(self._text))

    def add(self, text: str, *, is_reasoning: bool) -> None:
        if is_reasoning != self._is_reasoning:
            self._print(len(self._text))
            self._is_reasoning, self._next_frame_time = is_reasoning, 0.0
        self._text += printable(text)
        if (started := time.perf_counter()) >= self._next_frame_time:
            self._print(self._num_finished_characters())
            self._live.update(self._lines(self._text, max_lines=self._console.height - 2), refresh=True)
            self._next_frame_time = started + max(
                _FRAME_SECONDS, _REST_FACTOR * (time.perf_counter() - started)
            )

    def _num_finished_characters(self) -> int:
        """An unfinished line may yet turn out to continue a list or a table, so it starts no block."""
        lines = self._text.split("\n")[:-1]
        starts = [token.map[0] for token in _PARSER.parse("\n".join(lines)) if token.level == 0 and token.map]
        return sum(len(line) + 1 for line in lines[: starts[-1]]) if starts else 0

    def _print(self, num_characters: int) -> None:
        finished, self._text = self._text[:num_characters], self._text[num_characters:]
        if finished.strip():
            self._live.update("")
            self._console.print(self._lines(finished))
            self._has_printed = True

    def _lines(self, text: str, max_lines: int = 0) -> SegmentLines:
        """The last `max_lines` of them, or all. One blank line stands between blocks."""
        shown: RenderableType = _markdown(text)
        if self._is_reasoning:
            shown = Padding(Text(text.strip(), "dim italic"), (0, 0, 0, 2), expand=False)
        lines = self._console.render_lines(shown, pad=False)
        filled = [index for index, line in enumerate(lines) if any(part.text.strip() for part in line)]
        lines = [*[[]] * self._has_printed, *lines[filled[0] : filled[-1] + 1]] if filled else []
        return SegmentLines(lines[-max_lines:], new_lines=True)
