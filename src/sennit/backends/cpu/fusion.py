"""A pass over a program's ops that joins neighbours, to save phases and trips through memory. No bit changes."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from sennit.program import ops
from sennit.program.buffers import Buffer, Storage

_ROW_WISE = (ops.Combine, ops.Map, ops.Norm, ops.Rotate)


@dataclass(frozen=True)
class Chain(ops.Op):
    """Ops that work on each row by itself. A thread takes a row through all of them."""

    links: tuple[ops.Op, ...]

    @property
    def label(self) -> str:
        return "+".join(dict.fromkeys(link.label for link in self.links))


@dataclass(frozen=True)
class RoutedLinears(ops.Op):
    """A route, and the quantized experts that read its sorted rows.

    Those rows are never written. A token is quantized once, and its codes go to each of its experts.
    """

    route: ops.Route
    linears: tuple[ops.Linear, ...]


def fuse(part: Sequence[ops.Op], read_later: Collection[Storage]) -> list[ops.Op]:
    """The ops of a body or a head, fused. `read_later` is what anything after them may read."""
    return list(_chain_rows(_route_directly(part, read_later)))


def buffers_of(op: ops.Op) -> Iterator[tuple[str, Buffer]]:
    """Each buffer that an op names, with the name of its field."""
    for name, value in vars(op).items():
        values = value if isinstance(value, tuple) else (value,)
        yield from ((name, each) for each in values if isinstance(each, Buffer))
    for inner in op.prepare if isinstance(op, ops.Tap) else ():
        yield from (("prepare", buffer) for _, buffer in buffers_of(inner))


def _route_directly(part: Sequence[ops.Op], read_later: Collection[Storage]) -> Iterator[ops.Op]:
    index = 0
    while index < len(part):
        op = part[index]
        index += 1
        if isinstance(op, ops.Route) and not op.weigh_inputs:
            linears = tuple(_quantized_readers(op, islice(part, index, None)))
            rest = islice(part, index + len(linears), None)
            if linears and _is_dead(op.sorted, rest, read_later):
                op = RoutedLinears(op, linears)
                index += len(linears)
        yield op


def _quantized_readers(route: ops.Route, following: Iterator[ops.Op]) -> Iterator[ops.Linear]:
    for op in following:
        if not isinstance(op, ops.Linear) or op.x != route.sorted or op.offsets != route.offsets:
            return
        if not op.matrix.dtype.is_quantized or op.out.storage in (route.x.storage, route.sorted.storage):
            return
        yield op


def _is_dead(buffer: Buffer, following: Iterator[ops.Op], read_later: Collection[Storage]) -> bool:
    """Whether nothing reads the buffer before it is written anew."""
    for op in following:
        uses = [(name, used) for name, used in buffers_of(op) if used.storage is buffer.storage]
        if isinstance(op, ops.Route) and uses == [("sorted", buffer)]:
            return True
        if isinstance(op, ops.Linear) and uses == [("out", buffer)]:
            return not (op.accumulate or op.multiply)
        if uses:
            return False
    return buffer.storage not in read_later


def _chain_rows(part: Iterator[ops.Op]) -> Iterator[ops.Op]:
    links: list[ops.Op] = []
    for op in part:
        if not isinstance(op, _ROW_WISE) or any(_crosses_rows(op, link) for link in links):
            yield from _joined(links)
            links = []
        if isinstance(op, _ROW_WISE):
            links.append(op)
        else:
            yield op
    yield from _joined(links)


def _joined(links: list[ops.Op]) -> list[ops.Op]:
    return [Chain(tuple(links))] if len(links) > 1 else links


def _crosses_rows(first: ops.Op, second: ops.Op) -> bool:
    """Whether either touches the sorted rows of the other, of which a token reads several."""
    return any(
        isinstance(one, ops.Combine)
        and any(used.storage is one.sorted.storage for _, used in buffers_of(other))
        for one, other in ((first, second), (second, first))
    )
