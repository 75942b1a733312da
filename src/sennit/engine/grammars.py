"""Compiles constraints within limits on time, memory and depth, and once for equal ones."""

import marshal
import os
import re
import select
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from sennit import validation as check
from sennit.engine import trial
from sennit.engine.allowance import OverAllowanceError, allowance
from sennit.engine.automaton import Automaton, Growth
from sennit.engine.constraint import Constraint, is_dead_end
from sennit.engine.forcing import NO_FORCING, Speller, may_force_much
from sennit.engine.structured import ARGUMENT, MAX_GRAMMAR_CHARACTERS, StructuredOutputsParams
from sennit.errors import ConstraintError, GenerationError
from sennit.text import Tokenizer
from sennit.text.messages import check_text

MAX_COMPILE_SECONDS = 0.5  # of CPU time, so that a busy machine refuses nothing more
MAX_COMPILE_BYTES = 64 << 20
# For what compiling took, typically 170 KiB, and as much again for growth. More tokens lead to more states.
_CACHE_BYTES, _CACHE_BYTES_PER_TOKEN, _CACHE_ENTRIES = 4 << 20, 256, 64
_LEAST_GROWTH_BYTES = 32 << 20  # for the grammars of replies under way
_POLL_SECONDS = 0.02
_POSITION = re.compile(r"at \d+\(\d+\): ")
_LISTING = re.compile(r"\n +\d+ \| .*", re.DOTALL)


class _Refusal(NamedTuple):
    cause: str
    is_limit: bool = False
    num_bytes: int = 0


class Grammars:
    """For one vocabulary, which it indexes at first use. Threads may share one."""

    def __init__(self, vocab_size: int, end_tokens: frozenset[int], model_bytes: int = 0) -> None:
        """`model_bytes` is the larger of the weights and the cache budget."""
        self._max_growth = max(model_bytes // 2, _LEAST_GROWTH_BYTES)
        self._vocab_size, self._end_tokens = vocab_size, sorted(end_tokens)
        self._vocabulary: Any = None
        self._special_tokens: dict[int, bytes] = {}
        self._cache: OrderedDict[str, Constraint | _Refusal] = OrderedDict()  # least recently used first
        self._max_bytes = _CACHE_BYTES + _CACHE_BYTES_PER_TOKEN * vocab_size
        self._lock, self._vocabulary_lock = threading.Lock(), threading.Lock()
        self._compiling: WeakValueDictionary[str, Any] = WeakValueDictionary()  # a lock for each grammar

    def compile(self, params: StructuredOutputsParams, tokenizer: Tokenizer) -> Constraint:
        """The constraint at its start. It is shared, so a reply must use a copy."""
        grammar = params.lark()
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise check.refuse(ARGUMENT, f"{len(grammar)} characters", f"at most {MAX_GRAMMAR_CHARACTERS}")
        check_text(grammar, ARGUMENT)
        if (result := self._cached(grammar)) is None:
            if not allowance.get().compile_seconds:
                raise OverAllowanceError
            with self._lock:
                turn = self._compiling.setdefault(grammar, threading.Lock())
            with turn:
                result = self._cached(grammar) or self._remember(grammar, self._build(grammar, tokenizer))
        if isinstance(result, Constraint):
            return result
        cause = result.cause if params.is_callers_grammar else _POSITION.sub("", result.cause)
        raise ConstraintError(ARGUMENT, cause, is_limit=result.is_limit)

    def clear(self) -> None:
        with self._lock:
            self._cache.clear()

    def _cached(self, grammar: str) -> Constraint | _Refusal | None:
        with self._lock:
            result = self._cache.pop(grammar, None)
            # Building it again is better done here than on the engine's thread.
            if result is None or (isinstance(result, Constraint) and not result.automaton.is_built):
                return None
            self._cache[grammar] = result
            return result

    def _remember(self, grammar: str, result: Constraint | _Refusal) -> Constraint | _Refusal:
        with self._lock:
            cache = self._cache
            cache[grammar] = result
            while len(cache) > 1 and (
                len(cache) > _CACHE_ENTRIES
                or sum(each.num_bytes for each in cache.values()) > self._max_bytes
            ):
                cache.popitem(last=False)
        return result

    def _build(self, grammar: str, tokenizer: Tokenizer) -> Constraint | _Refusal:
        import llguidance

        self._index(llguidance, tokenizer)
        outcome = _run_trial(
            library_folder=llguidance.__path__[0],
            grammar=grammar + NO_FORCING,
            vocab_size=self._vocabulary.vocab_size,
            special_tokens=self._special_tokens,
            end_tokens=self._end_tokens,
        )
        if isinstance(outcome, _Refusal):
            return outcome
        source = grammar + NO_FORCING * may_force_much(grammar)
        build = partial(trial.new_matcher, llguidance, self._vocabulary, source)
        matcher = build()
        if not matcher.is_error():
            return Constraint(Automaton(matcher, build, self._growth), num_bytes=outcome)
        return _Refusal(
            "nothing matches it" if is_dead_end(matcher.get_error()) else _one_line(matcher.get_error())
        )

    def _index(self, library: Any, tokenizer: Tokenizer) -> None:
        """A token stands for the bytes that it adds to a reply's text, so that grammar and text agree."""
        with self._vocabulary_lock:
            if self._vocabulary is not None:
                return
            size = max(self._vocab_size, tokenizer.backend.get_vocab_size())
            tokens = [tokenizer.token_bytes(token) for token in range(size)]
            # As in llguidance's own reading of a tokenizer, a grammar can name any added token like <think>.
            self._special_tokens = {
                token: added.content.encode()
                for token, added in tokenizer.backend.get_added_tokens_decoder().items()
                if token < size and (added.special or (added.content[:1], added.content[-1:]) == ("<", ">"))
            }
            for token in self._end_tokens:  # these end a reply, so they can't be part of its text
                self._special_tokens.setdefault(token, tokens[token])
            for token, spelling in self._special_tokens.items():
                tokens[token] = spelling
            self._growth = Growth(self._max_bytes, self._max_growth)
            special = self._special_tokens
            speller = Speller(tokenizer, tokens, special)
            self._vocabulary = trial.new_vocabulary(library, tokens, list(special), self._end_tokens, speller)


def _one_line(error: str) -> str:
    """llguidance's message without its listing of the grammar. It may quote a long regex before the reason."""
    line = " ".join(_LISTING.sub("", error).split())
    return line if len(line) <= 200 else f"{line[:100]} ... {line[-100:]}"


def _run_trial(**task: Any) -> int | _Refusal:
    """The bytes that compiling takes, or why it fails."""
    allowed = allowance.get()
    allowed.check()
    seconds = min(allowed.compile_seconds, MAX_COMPILE_SECONDS)
    data = marshal.dumps({**task, "max_seconds": seconds, "max_bytes": MAX_COMPILE_BYTES})
    pipe = subprocess.PIPE
    command = [sys.executable, "-I", "-S", trial.__file__]
    environment = {**os.environ, "RUST_BACKTRACE": "0"}  # a trace takes memory that may have run out
    # In a group of its own, so that a terminal's Ctrl-C reaches only the caller.
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, process_group=0
    ) as process:
        assert process.stdin is not None and process.stdout is not None and process.stderr is not None
        try:
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(data)
            poller = select.poll()
            poller.register(process.stdout, select.POLLIN)
            while not poller.poll(1000 * _POLL_SECONDS):
                allowed.check()
            answer, complaint = process.stdout.read(), process.stderr.read().decode(errors="replace")
            status = process.wait()
        finally:
            process.kill()
    if answer:
        error, num_bytes = marshal.loads(answer)
        return _Refusal(_one_line(error)) if error and not is_dead_end(error) else int(num_bytes)
    if status == -signal.SIGPROF and seconds < MAX_COMPILE_SECONDS:
        raise OverAllowanceError
    if status == -signal.SIGPROF:
        excess = f"compiling it passes the limit of {MAX_COMPILE_SECONDS} s"
    elif "memory allocation" in complaint or "MemoryError" in complaint:
        excess = f"compiling it passes the limit of {MAX_COMPILE_BYTES >> 20} MiB"
    elif status in (-signal.SIGSEGV, -signal.SIGBUS):
        excess = "its references, rules or groups nest beyond the limit"
    else:
        raise GenerationError(
            f"the process that compiles constraints ended with {status}: {complaint[-200:]!r}"
        )
    return _Refusal(f"{excess}; simplify it", is_limit=True)
