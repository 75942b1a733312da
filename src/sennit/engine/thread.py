"""Runs the engine on a thread of its own, so that callers share steps and Ctrl-C never lands inside one."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from sennit.engine.core import EngineCore
from sennit.errors import GenerationError

Value = TypeVar("Value")
_Command = tuple[Callable[[EngineCore], Any], Future[Any]]


class EngineThread:
    """Only this thread touches the core. It steps while there is work, and runs commands between steps."""

    def __init__(self, core: EngineCore) -> None:
        self.failure: GenerationError | None = None  # why it takes no more work
        self._core: EngineCore | None = core
        self._start(core)

    def post(self, command: Callable[[EngineCore], Value]) -> Future[Value]:
        """Have `command` run between two steps."""
        if self._process != os.getpid() and self._core is not None:
            # A fork leaves the thread behind, perhaps mid-step, and the requests are the parent's.
            self._core.model.cache.backing = None  # its threads are gone too, and may have held locks
            self._core.model.cache.reset()
            self._start(type(self._core)(self._core.model))
        future: Future[Value] = Future()
        with self._lock:
            if self.failure is None:
                self._commands.put((command, future))
            else:
                future.set_exception(GenerationError(str(self.failure)))
        return future

    def close(self) -> None:
        """Fail what is unfinished, and let go of the model."""
        self._core = None
        if self._process != os.getpid():
            self._lock = threading.RLock()
        self._refuse(GenerationError("this LLM has been closed; create another"))
        if self._process == os.getpid() and threading.current_thread() is not self._thread:
            self._thread.join()

    def _start(self, core: EngineCore) -> None:
        self._core, self._process = core, os.getpid()
        self._lock = threading.RLock()
        self._commands: SimpleQueue[_Command | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, args=(core,), name="sennit-engine", daemon=True)
        self._thread.start()

    def _refuse(self, failure: GenerationError) -> None:
        with self._lock:
            self.failure = self.failure or failure
            self._commands.put(None)

    def _serve(self, core: EngineCore) -> None:
        commands = self._commands
        try:
            while True:
                if commands.empty() and core.has_work:
                    core.step()
                elif not self._run_command(core, commands.get()):
                    break
        except BaseException as error:
            failure = GenerationError(f"the engine stopped after an internal error: {error!r}")
            failure.__cause__ = error
            self._refuse(failure)
        for sequence in (*core.scheduler.running, *core.scheduler.waiting):
            if sequence.request.num_unfinished:
                sequence.request.fail(self.failure)
        core.close()  # a caller may still hold a request, and through it the pools
        while not commands.empty():
            if (entry := commands.get()) is not None:
                entry[1].set_exception(self.failure)

    @staticmethod
    def _run_command(core: EngineCore, entry: _Command | None) -> bool:
        if entry is None:
            return False
        command, future = entry
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(command(core))
            except BaseException as error:
                future.set_exception(error)
                if not isinstance(error, Exception):
                    raise
        return True
