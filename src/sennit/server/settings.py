"""What a server can be told, and the limits that it can't."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from sennit import validation as check
from sennit.errors import InvalidArgumentError

MAX_TOP_LOGPROBS = 128
MAX_LIST_LENGTH = 1024  # of tools, logit_bias and stop_token_ids
MAX_MESSAGES = 16384
MAX_CALL_TOKENS = 1 << 19  # of all a call's prompts, unless one context is longer
MAX_TEXT_TOKENS = 1 << 17  # of text that needn't fit the context, unless that is over half as long
MAX_REPLY_ENTRIES = 1 << 22  # logprobs and repeated prompt tokens, over all choices
MAX_INLINE_BYTES = 128 << 20  # of hidden states, before base64
_FULL_WEIGHT_BYTES = 128 << 20
BYTES_PER_BODY_BYTE = 4  # a call keeps its parsed body

STEP_SECONDS = 0.1  # a served engine's max_step_seconds, unless it is given
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def memory_share(weight_bytes: float) -> float:
    """The part of the limits on parsed bodies and the queue that holds for this model.

    With the whole of them, clients could take more memory than a tiny model's server has when idle.
    """
    return min(max(weight_bytes / _FULL_WEIGHT_BYTES, 0.3), 1)


def max_stored_bytes(weight_bytes: float) -> int:
    """Of the responses that a later request can continue. They stay, so a tiny model's server keeps few."""
    return int(min(max(weight_bytes / 4, 4 << 20), 32 << 20))


@dataclass(frozen=True, kw_only=True)
class Settings:
    model_name: str  # what clients call the model
    model_aliases: Sequence[str] = ()  # more names that a request may give; "*" is any
    logprobs_mode: str = "raw_logprobs"
    hidden_states_dir: str | os.PathLike[str] | None = None
    hidden_states_layers: Sequence[int | str] | None = None  # by default, those that EAGLE-3 trains on
    max_queued_sequences: int = 4096  # accepted and unfinished, so the running ones count

    api_key: str | None = None
    allowed_hosts: Sequence[str] = LOOPBACK_HOSTS  # "*" is any
    allowed_origins: Sequence[str] = ()  # likewise
    max_body_bytes: int = 16 << 20
    keep_alive_seconds: float = 10.0  # of silence in a stream, before a comment is sent
    stall_seconds: float = 300.0  # that a client may take to send its body, or to accept one write

    def __post_init__(self) -> None:
        if not isinstance(self.model_name, str) or not self.model_name:
            raise check.refuse("model_name", self.model_name, "a name")
        if self.api_key is not None and not (self.api_key and self.api_key == self.api_key.strip()):
            raise InvalidArgumentError("the API key is empty or has spaces at its ends; expected neither")
        if self.hidden_states_layers is not None and self.hidden_states_dir is None:
            raise InvalidArgumentError("hidden_states_layers is given without hidden_states_dir; add that")
        for name in ("model_aliases", "allowed_hosts", "allowed_origins"):
            if isinstance(getattr(self, name), str):
                raise check.refuse(name, getattr(self, name), "a list of strings")
        check.choice("logprobs_mode", self.logprobs_mode, ("raw_logprobs", "processed_logprobs"))
        check.integer("max_queued_sequences", self.max_queued_sequences, 1)
        check.integer("max_body_bytes", self.max_body_bytes, 1)
        check.number("keep_alive_seconds", self.keep_alive_seconds, 0, 86400, above=True)
        check.number("stall_seconds", self.stall_seconds, 0, 86400, above=True)
