"""Draft heads: a layer or two that guess tokens from the target's hidden states."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from sennit.checkpoint import TensorSource
from sennit.errors import CheckpointError
from sennit.layers.linear import Linear
from sennit.models.decoder import Decoder
from sennit.program.buffers import Buffer
from sennit.program.recorder import Recorder
from sennit.weights.scope import Scope


class DraftHead(ABC):
    """The target stores one row for each token, as wide as its own residual stream. From that row and the next
    token, the head guesses the token after. Its own state then takes the row's place for a further guess.
    """

    output: Linear  # from `advance`'s rows to logits, once declared
    reads_target_cache = False  # so it has none of its own, and needs no row but the latest
    token_ids: list[int] | None = None  # the target's id for each logit, unless they are the same

    def __init__(self, target: Decoder) -> None:
        self.target = target

    @abstractmethod
    def canonical(self, stored: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
        """Stored tensors under the names that `declare` will use."""

    @abstractmethod
    def declare(self, root: Scope) -> None:
        """Build the layers. The target's have been built."""

    def observe(self, recorder: Recorder, point: int, hidden: Buffer) -> Buffer | None:
        """Is shown the target's residual stream after `point` blocks. At one point it returns the row to store."""
        return hidden if point == self.target.num_layers else None

    def prepare(self, recorder: Recorder, stored: Buffer) -> None:
        """Turn stored rows into states, in place."""
        self.target._final_norm(recorder, stored, stored)

    @abstractmethod
    def advance(self, recorder: Recorder, state: Buffer) -> tuple[Buffer, Buffer]:
        """From states and the step's tokens to the rows that `output` reads, and the next states."""


def require_same(what: str, found: int, expected: int) -> None:
    if found != expected:
        raise CheckpointError(
            f"its {what} is {found}, and the model's is {expected}; use a drafter that was made for this model"
        )
