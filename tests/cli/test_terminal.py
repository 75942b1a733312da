"""`sennit chat` and the progress bars, on a real terminal."""

import contextlib
import json
import re

import pytest

from tests.server.models import FULL_TEMPLATE
from tests.support.checkpoints import TRAINED_MODEL, copy_checkpoint, edit_json
from tests.support.terminal import Terminal

UP, ALT_ENTER, CTRL_C, CTRL_D = "\x1b[A", "\x1b\r", "\x03", "\x04"


class Chat(Terminal):
    def __init__(self, folder, reply, *flags, **variables):
        self._log = folder / "prompts"
        variables |= {"REPLY": reply, "PROMPTS": str(self._log), "XDG_CACHE_HOME": str(folder / "cache")}
        super().__init__("-m", "tests.cli.scripted", "chat", folder, "--threads=1", *flags, **variables)
        self.wait_until(lambda text: text.endswith(">>>"))

    def type(self, keys):
        """Returns what has been added to the screen by the next prompt."""
        before = len(self.text())
        self.process.send(keys)
        return self.wait_until(lambda text: text[before:].endswith("\n>>>"))[before:]

    def prompts(self):
        return [json.loads(line) for line in self._log.read_text().splitlines()]


@pytest.fixture
def chat(tmp_path):
    edit_json(copy_checkpoint(tmp_path) / "tokenizer_config.json", chat_template=FULL_TEMPLATE)
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **variables: stack.enter_context(Chat(tmp_path, *arguments, **variables))


def test_a_paste_and_typed_lines_are_one_turn_and_come_back_in_the_next_run(chat, tmp_path):
    first = chat("Fine.")
    shown = first.type(f"\x1b[200~one\rtwo\r\rthree\x1b[201~{ALT_ENTER}four\r")
    assert re.search(r"\nFine\.\n6 tokens · [\d,.]+ tokens/s · first after [\d.]+ s\n", shown)
    first.process.send(CTRL_D)
    assert first.finish() == 0
    second = chat("Again.")
    second.process.send(UP)
    second.wait_until(lambda text: "four" in text)
    second.type("\r")
    assert [prompt.count("one\ntwo\n\nthree\nfour") for prompt in second.prompts()] == [1, 1]
    assert (tmp_path / "cache/sennit/chat-history").stat().st_mode & 0o077 == 0


def test_the_commands(chat, tmp_path):
    terminal, saved = chat("Fine."), tmp_path / "my chat.json"
    assert "/save FILE" in terminal.type("/help\r")
    assert "no command /nope" in terminal.type("/nope\r")
    terminal.type("/system Be [bold]terse.\r")
    assert "\nBe [bold]terse.\n" in terminal.type("/system\r")
    terminal.type("/etc/hosts is what?\r")
    terminal.type(f"/save {saved}\r")
    terminal.type("/clear\r")
    assert "exists" in terminal.type(f"/save {saved}\r")
    contents = [message["content"] for message in json.loads(saved.read_text())["messages"]]
    assert contents == ["Be [bold]terse.", "/etc/hosts is what?", "Fine."]
    terminal.type("Next\r")
    assert "terse" in terminal.prompts()[-1] and "hosts" not in terminal.prompts()[-1]
    assert "takes no text" in terminal.type("/clear the table\r")
    terminal.type('/system ""\r')
    terminal.type("Last\r")
    assert "Next" in terminal.prompts()[-1] and not re.search('terse|""', terminal.prompts()[-1])
    terminal.process.send("/bye\r")
    assert terminal.finish() == 0


def test_markdown_is_drawn_with_the_reasoning_apart_and_text_stays_text(chat):
    reply = "<think>Let me see.</think>A **strong** word\nand `code`.\n\n<div>[red]x</div> ![a](b.png)\n\n[1]: note"
    terminal = chat(reply + "\n\n\x1b]0;title\x07 &#x1b;[2J")
    shown = terminal.type("Hi\r")
    assert "  Let me see.\n\nA strong word\nand code.\n\n<div>[red]x</div> ![a](b.png)\n\n[1]: note" in shown
    assert terminal.cell("Let me").italics and terminal.cell("strong").bold
    assert "\x1b]0;" not in terminal.written and "\x1b[2J" not in terminal.written


def test_formulas_names_and_wide_cells_lose_no_characters(chat):
    line = r"2*3*4 and x**2 + y**2 in __init__, \(a\) \[b\]"
    shown = chat(f"{line} *so*\n\n|a|b|\n|-|-|\n|{'q' * 100}|c|").type("Hi\r")
    assert f"{line} so" in shown and shown.count("q") == 100


def test_a_message_that_is_typed_during_a_reply_is_sent_after_it(chat):
    terminal = chat("word " * 20, TOKEN_SECONDS="0.02")
    terminal.process.send("Hi\r")
    terminal.wait_until(lambda text: "word word" in text)
    terminal.process.send("ahead\r")
    shown = terminal.wait_until(lambda text: text.count("tokens/s") == 2)
    assert (shown.count("word"), shown.count("ahead")) == (40, 1)


def test_a_reply_that_is_longer_than_the_screen_is_printed_once(chat):
    items = [f"item{index}." for index in range(30)]
    reply = "Intro.\n\n" + "".join(f"- {item}\n" for item in items) + "\n```python\nlast = 1\n```\nEnd."
    shown = chat(reply, TOKEN_SECONDS="0.004").type("Hi\r")
    assert [shown.count(part) for part in ("Intro.", *items, "last = 1", "End.")] == [1] * 33


def test_ctrl_c_stops_the_reply_and_keeps_its_start(chat):
    terminal = chat("word " * 100, TOKEN_SECONDS="0.02")
    for _ in range(2):
        before = len(terminal.text())
        terminal.process.send("Hi\r")
        terminal.wait_until(lambda text, before=before: "word word" in text[before:])
        assert "stopped" in terminal.type(CTRL_C)
    assert 2 <= terminal.prompts()[-1].count("word") < 100


def test_a_full_context_drops_the_oldest_turns_and_keeps_the_system_message(chat):
    terminal = chat("Fine.", "--max-model-len=256", "--system=Rules.")
    shown = "".join(terminal.type(f"question {index}\r") for index in range(8))
    assert "error" not in shown and 1 <= shown.count("is full") <= 2
    assert "error: the prompt" in terminal.type(f"\x1b[200~{'long ' * 100}\x1b[201~\r")
    terminal.type("last\r")
    last = terminal.prompts()[-1]
    assert "Rules." in last and "question 7" in last and "question 0" not in last and "long" not in last


def test_a_first_run_leaves_only_its_answer_on_the_screen(tmp_path):
    command = ("generate", TRAINED_MODEL, "The capital of France is", "--max-tokens=2", "--temperature=0")
    variables = {"XDG_CACHE_HOME": str(tmp_path), "HF_HOME": str(tmp_path), "HF_HUB_VERBOSITY": "warning"}
    with Terminal("-m", "sennit", *command, **variables) as terminal:
        assert terminal.finish() == 0
    assert "Fetching" in terminal.written and "Loading [" in terminal.written
    assert terminal.text().splitlines()[-1] == " Paris." or terminal.text() == "Paris."
    assert "%" not in terminal.text() and "%" not in terminal.written.partition("Paris")[2]


def test_use_tqdm_draws_a_bar_and_erases_it(tmp_path):
    code = f"import sennit; sennit.LLM({str(copy_checkpoint(tmp_path))!r}).generate(['a', 'b'], sennit.SamplingParams(), use_tqdm=True)"
    with Terminal("-c", f"{code}; print('done')") as terminal:
        assert terminal.finish() == 0
    assert re.search(r"Prompts \[#+ +\]  50%", terminal.written) and terminal.text() == "done"
