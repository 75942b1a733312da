"""A model's computation, as data."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from sennit.program import ops
from sennit.program.buffers import Buffer


@dataclass(frozen=True)
class Program:
    """Ops that are valid for any step of up to `max_rows` tokens. It holds no memory and runs nothing.

    The body runs once, on the step's tokens. The head runs on the rows whose logits are wanted, `head_rows`
    at a time. A step may also read `inputs`, which the host or another program has written, and leaves its
    rows in `outputs`.
    """

    max_rows: int
    body: tuple[ops.Op, ...]
    head: tuple[ops.Op, ...] = ()
    head_rows: int = 0
    inputs: Mapping[Hashable, Buffer] = field(default_factory=dict)
    outputs: Mapping[Hashable, Buffer] = field(default_factory=dict)


@dataclass
class Work:
    """What one token costs, for pacing steps and for comparing a speed with the machine's limits."""

    weight_bytes: float = 0
    routed_bytes: float = 0  # those of the weights that are experts
    flops: float = 0  # without attention and the head
    head_flops: float = 0  # and the tail's, which also runs only for outputs
    attention: Counter[int | None] = field(default_factory=Counter)  # FLOPs per key, by window

    @classmethod
    def of(cls, program: Program) -> "Work":
        work = cls()
        body = program.body
        tail = next((index for index, op in enumerate(body) if isinstance(op, ops.BeginTail)), len(body))
        work.flops = work._count(body[:tail])
        work.head_flops = work._count(body[tail:] + program.head)
        return work

    def token_flops(self, context_length: int) -> float:
        """Without the output head."""
        return self.flops + sum(
            flops * min(context_length, window or context_length) for window, flops in self.attention.items()
        )

    def _count(self, part: tuple[ops.Op, ...]) -> int:
        """Adds up the weights and the attention of these ops, and returns their other FLOPs."""
        flops = top_k = 0
        for op in part:
            match op:
                case ops.Route():
                    top_k = op.places.width
                case ops.Linear(matrix=matrix):
                    active_groups = matrix.groups if op.offsets is None else top_k
                    flops += 2 * matrix.inputs * matrix.outputs * (1 + matrix.gated) * active_groups
                    num_bytes = matrix.num_bytes * active_groups / matrix.groups
                    self.weight_bytes += num_bytes
                    if active_groups < matrix.groups:
                        self.routed_bytes += num_bytes
                case ops.Attention(layout=layout):
                    heads = op.queries.width // layout.key_dim
                    self.attention[op.window.size] += 2 * heads * (layout.key_dim + layout.value_dim)
                case ops.BidirectionalAttention():
                    self.attention[None] += 2 * (op.queries.width + op.out.width)
                case ops.DeltaRule():
                    flops += 7 * op.values.width * (op.keys.width // op.key_heads)
                case ops.MambaScan():
                    flops += 5 * op.x.width * (op.b.width // op.groups)
        return flops
