"""Compiles one grammar under limits, as a process of its own.

llguidance recurses without bound and can't be interrupted, so a grammar first proves itself here. This is run
as a script and imports almost nothing, to start in a few milliseconds. It reads its task from stdin and
writes (error, bytes of memory). A signal ends it if it passes a limit.
"""

import _thread
import marshal
import resource
import signal
import sys
from typing import Any

# An eighth of a thread's usual stack, so that what passes here has room to spare in the engine.
_STACK_BYTES = 1 << 20
# Some limits show only once a reply has begun.
_WALKED_TOKENS = 8


class _Wrapper:
    """What llguidance reads of a tokenizer. It calls `spell` only for text that a grammar forces."""

    is_tokenizer_wrapper = True
    bos_token_id = None

    def __init__(
        self, tokens: list[bytes], special_ids: list[int], end_token: int | None, spell: Any
    ) -> None:
        self.tokens, self.special_token_ids, self.eos_token_id, self._spell = (
            tokens,
            special_ids,
            end_token,
            spell,
        )

    def __call__(self, text: str) -> Any:
        return self._spell(text)


def new_vocabulary(
    library: Any, tokens: list[bytes], special_ids: list[int], end_tokens: list[int], spell: Any = None
) -> Any:
    """`library` is llguidance."""
    wrapper = _Wrapper(tokens, special_ids, end_tokens[0] if end_tokens else None, spell)
    return library.LLTokenizer(wrapper, eos_token=end_tokens or None)


def new_matcher(library: Any, vocabulary: Any, grammar: str) -> Any:
    lark = library.LLMatcher.grammar_from_lark(grammar)
    # An object has a few items in a row for each optional property.
    limits = library.LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
    matcher = library.LLMatcher(vocabulary, lark, log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher


def _data_bytes() -> int:
    """What counts against RLIMIT_DATA."""
    with open("/proc/self/statm") as file:
        return int(file.read().split()[5]) * resource.getpagesize()


def _try(task: dict[str, Any]) -> tuple[str, int]:
    sys.path.insert(0, task["library_folder"])
    library = __import__("_lib")  # llguidance's native module: the package around it is slow to import
    # Special tokens keep their ids, since a grammar may name them. Single bytes stand for all the others.
    special: dict[int, bytes] = task["special_tokens"]
    tokens = [b""] * task["vocab_size"]
    byte_ids = [token for token in range(min(len(tokens), 256 + len(special))) if token not in special][:256]
    for token, data in (*zip(byte_ids, map(int.to_bytes, range(256)), strict=False), *special.items()):
        tokens[token] = data
    vocabulary = new_vocabulary(library, tokens, list(special), task["end_tokens"])

    data_bytes = _data_bytes()
    resource.setrlimit(resource.RLIMIT_DATA, (data_bytes + task["max_bytes"],) * 2)
    signal.setitimer(signal.ITIMER_PROF, task["max_seconds"])
    matcher = new_matcher(library, vocabulary, task["grammar"])
    for _ in range(_WALKED_TOKENS):
        if matcher.is_stopped():
            break
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        if (token := next((token for token in byte_ids if allowed >> token & 1), -1)) < 0:
            break
        matcher.consume_token(token)
    return matcher.get_error(), max(_data_bytes() - data_bytes, 0)


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    task, done = marshal.loads(sys.stdin.buffer.read()), _thread.allocate_lock()

    def run() -> None:
        try:
            sys.stdout.buffer.write(marshal.dumps(_try(task)))
        except BaseException as error:
            print(repr(error), file=sys.stderr)
        finally:
            done.release()

    done.acquire()
    _thread.stack_size(_STACK_BYTES)
    _thread.start_new_thread(run, ())
    done.acquire()


if __name__ == "__main__":
    _main()
