"""`sennit chat` on a terminal: editing, commands, and replies as they grow."""

import json
import os
import sys
import termios
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from rich.console import Console
from rich.text import Text

from sennit.chat import Content, Reasoning
from sennit.checkpoint.files import cache_folder
from sennit.cli.dialogue import Dialogue, Reply
from sennit.cli.rendering import THEME, ReplyView, printable
from sennit.engine.tally import Tally
from sennit.errors import InvalidArgumentError, SennitError

_HELP = """\
Enter sends. Alt-Enter or Ctrl-J starts a line, and a paste stays whole.
Up and Ctrl-R recall earlier messages. Ctrl-C stops a reply.

/clear          Forget the conversation
/system [TEXT]  Show or set the system message; "" removes it
/save FILE      Write the conversation as JSON
/bye            Leave, as Ctrl-D does
/help           Show this"""

_KEYS = KeyBindings()


@_KEYS.add("escape", "enter")
@_KEYS.add("c-j")
def _start_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


def _history() -> History:
    """Only the user may read it. Without a cache folder it lasts for this run."""
    path = cache_folder() / "chat-history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)


@contextmanager
def _holding_keys() -> Iterator[None]:
    """Keys wait for the next prompt. An echo would shift what is redrawn, and Enter would arrive as Ctrl-J."""
    before = termios.tcgetattr(sys.stdin)
    input_flags, output_flags, control_flags, local_flags, *rest = before
    input_flags &= ~termios.ICRNL
    local_flags &= ~(termios.ECHO | termios.ICANON)
    termios.tcsetattr(
        sys.stdin, termios.TCSANOW, [input_flags, output_flags, control_flags, local_flags, *rest]
    )
    try:
        yield
    finally:
        with suppress(termios.error):  # the terminal may have gone
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


class Terminal:
    def __init__(self, dialogue: Dialogue, model: str) -> None:
        self._dialogue, self._model = dialogue, model
        self._console = Console(theme=THEME)
        self._session: PromptSession[str] = PromptSession(
            [("bold", ">>> ")], prompt_continuation="... ", history=_history(), key_bindings=_KEYS
        )

    def run(self) -> None:
        engine = self._dialogue.engine
        facts = f"{engine.quantization or engine.dtype}, {engine.kernels}, {engine.max_model_len:,} tokens"
        self._say(f"{self._model} ({facts})\n/help lists the commands, and Ctrl-D leaves.\n")
        with suppress(EOFError), _holding_keys():
            while True:
                try:
                    self._obey(self._session.prompt())
                except KeyboardInterrupt:
                    pass
                except (SennitError, OSError) as error:
                    self._say(f"error: {error}\n", "red")

    def _obey(self, text: str) -> None:
        """A word such as /clear is a command. A text that starts with a path, such as /etc/hosts, is a message."""
        if not text.strip():
            return
        word, *rest = text.strip().split(maxsplit=1)
        if not (word.startswith("/") and (word[1:].isalpha() or word == "/?")):
            return self._answer(self._dialogue.ask(text))
        match word, rest:
            case "/bye" | "/exit" | "/quit", _:
                raise EOFError
            case "/help" | "/?", _:
                self._say(f"{_HELP}\n", "")
            case "/clear", [_]:
                raise InvalidArgumentError("/clear takes no text; send it alone to forget the conversation")
            case "/clear", _:
                self._dialogue.clear()
                self._say("The conversation is cleared.\n")
            case "/system", []:
                self._say(f"{self._dialogue.system or 'There is no system message.'}\n")
            case "/system", ['""' | "''"]:
                self._dialogue.system = None
                self._say("The system message is removed.\n")
            case "/system", [system]:
                self._dialogue.system = system
                self._say("The system message is set.\n")
            case "/save", [name]:
                self._save(Path(os.path.expanduser(name.strip("\"'"))))
            case "/save", _:
                raise InvalidArgumentError("/save needs a file's name, as in /save chat.json")
            case _:
                raise InvalidArgumentError(f"there is no command {word}; /help lists them")

    def _save(self, path: Path) -> None:
        """Dropped turns are saved too."""
        messages = self._dialogue.messages(self._dialogue.turns)
        try:
            with path.open("x", encoding="utf-8", errors="backslashreplace") as file:
                print(json.dumps({"messages": messages}, ensure_ascii=False, indent=2), file=file)
        except FileExistsError:
            raise InvalidArgumentError(f"{path} exists; choose another name") from None
        self._say(f"Saved {len(messages)} messages in {path}.\n")

    def _answer(self, reply: Reply) -> None:
        if reply.notice:
            self._say(f"Note: {reply.notice}.", "yellow")
        with ReplyView(self._console) as view, suppress(KeyboardInterrupt), closing(reply.pieces()) as pieces:
            for _, events in pieces:
                for event in events:
                    if isinstance(event, Reasoning | Content):
                        view.add(event.text, is_reasoning=isinstance(event, Reasoning))
        self._say(f"{_summary(reply)}\n")

    def _say(self, text: str, style: str = "dim") -> None:
        self._console.print(Text(printable(text), style))


def _summary(reply: Reply) -> str:
    tally, ending = Tally.of([reply.request]), reply.request.output.outputs[0].finish_reason
    parts = [f"{tally.generated_tokens:,} token{'s' * (tally.generated_tokens != 1)}"]
    if tally.tokens_per_second:
        parts.append(f"{tally.tokens_per_second:,.1f} tokens/s")
    if tally.first_token_seconds:
        parts.append(f"first after {tally.first_token_seconds:.2f} s")
    if ending != "stop":
        parts.append("cut at the limit" if ending == "length" else "stopped")
    return " · ".join(parts)
