"""Lets a server ration the work of preparing a request, and end it when the client leaves."""

import math
import threading
from contextvars import ContextVar
from dataclasses import dataclass, field


class AbandonedError(Exception):
    """Nobody waits for the request any more."""


class OverAllowanceError(Exception):
    """The request may be within the limits, but needs more time than this attempt was given."""


@dataclass(frozen=True)
class Allowance:
    compile_seconds: float = math.inf  # for a constraint that isn't cached
    max_sequences: float = math.inf
    abandoned: threading.Event = field(default_factory=threading.Event)
    max_stored_bytes: float = math.inf  # of earlier turns, which a request names instead of sending them

    def check(self) -> None:
        if self.abandoned.is_set():
            raise AbandonedError


_UNRATIONED = Allowance()
allowance: ContextVar[Allowance] = ContextVar("allowance", default=_UNRATIONED)
