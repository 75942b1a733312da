"""Joins neighbouring ops. In a decode step a small kernel costs about as much as a matmul."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sennit.program import ops
from sennit.program.buffers import Buffer
from sennit.program.formats import DType


@dataclass(frozen=True, eq=False)
class BeforeNorm(ops.Op):
    """A matmul that also applies the next norm's weight, and leaves the sums of its result's squares."""

    linear: ops.Linear
    norm: ops.Norm

    @property
    def label(self) -> str:
        return self.linear.label


@dataclass(frozen=True, eq=False)
class AfterNorm(ops.Op):
    """A matmul that reads what `source` left, and applies the norm's scale to its own result."""

    linear: ops.Linear
    source: BeforeNorm

    @property
    def label(self) -> str:
        return self.linear.label


@dataclass(frozen=True, eq=False)
class GatedAttention(ops.Op):
    attention: ops.Attention
    gate: ops.Map

    @property
    def label(self) -> str:
        return self.attention.label


def buffers(op: ops.Op) -> Iterator[tuple[str, Buffer]]:
    """Those that an op names, with their fields."""
    yield from ((name, value) for name, value in vars(op).items() if isinstance(value, Buffer))
    for inner in op.prepare if isinstance(op, ops.Tap) else ():
        yield from buffers(inner)


def fuse(body: Sequence[ops.Op], later: Sequence[ops.Op], kept: Sequence[Buffer]) -> list[ops.Op]:
    """`later` runs after the body, and `kept` is read after that."""
    fused: list[ops.Op] = []
    index = 0

    def is_spent(buffer: Buffer) -> bool:
        is_kept = any(other.storage is buffer.storage for other in kept)
        return not is_kept and _is_overwritten(buffer, [*body[index + 2 :], *later])

    while index < len(body):
        op, following = body[index], body[index + 1] if index + 1 < len(body) else None
        last = next((i for i in reversed(range(len(fused))) if not isinstance(fused[i], ops.Tap)), None)
        match None if last is None else fused[last], op, following:
            case ops.Linear() as before, ops.Norm() as norm, ops.Linear() as after if (
                last is not None and _can_fold(before, norm, after) and is_spent(norm.out)
            ):
                fused[last] = source = BeforeNorm(before, norm)
                fused.append(AfterNorm(after, source))
                index += 2
            case _, ops.Attention() as attention, ops.Map() as gate if _is_gate(attention, gate) and is_spent(
                attention.out
            ):
                fused.append(GatedAttention(attention, gate))
                index += 2
            case _:
                fused.append(op)
                index += 1
    return fused


def _can_fold(before: ops.Linear, norm: ops.Norm, after: ops.Linear) -> bool:
    return (
        before.out == norm.x
        and after.x == norm.out
        and norm.x.storage is not norm.out.storage
        and norm.width == norm.x.width
        and norm.weight is not None
        and norm.bias is None
        and norm.gate is None
        and not (norm.center or norm.accumulate)
        and all(linear.matrix.groups == 1 and linear.offsets is None for linear in (before, after))
        and norm.out.dtype is not DType.float16  # whose range may not hold a row that isn't scaled yet
    )


def _is_gate(attention: ops.Attention, gate: ops.Map) -> bool:
    is_plain = gate.scale == gate.input_scale == 1 and not gate.accumulate and gate.weight is None
    is_apart = attention.out.storage not in (gate.x.storage, gate.out.storage)
    return is_plain and is_apart and gate.factor == attention.out and gate.x.width == attention.out.width


def _is_overwritten(buffer: Buffer, later: Sequence[ops.Op]) -> bool:
    """Whether no op reads it before one has written all of it."""
    for op in later:
        if uses := [(name, other) for name, other in buffers(op) if other.storage is buffer.storage]:
            adds = isinstance(op, ops.Combine) or vars(op).get("accumulate") or vars(op).get("multiply")
            return uses == [("out", buffer)] and not adds
    return True
