"""What a graph is lowered to: immutable steps, each of which is one kernel and yields a row for each token."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from sennit.layers.norm import Norm
from sennit.onnx.graph import Node
from sennit.onnx.matrices import Parts, Weight
from sennit.program.formats import Activation, Array

_serials = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    width: int
    # A step is made after its inputs, so this is an order to run them in.
    serial: int = field(init=False, default_factory=lambda: next(_serials))

    @property
    def inputs(self) -> list[Step]:
        return [value for value in vars(self).values() if isinstance(value, Step)]

    @property
    def owner(self) -> Step:
        """The step whose buffer holds these rows."""
        return self

    @property
    def overwritten(self) -> Step | None:
        """The input whose values the kernel expects to find in its output buffer."""
        return None

    @property
    def parts(self) -> Parts:
        """The weights of its matrix, if it has one."""
        return ()


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(Step):
    table: Weight
    ids: str  # the graph's input
    scale: float = 1.0

    @property
    def parts(self) -> Parts:
        return (self.table,)


@dataclass(frozen=True, eq=False, repr=False)
class Columns(Step):
    """A view, which costs nothing."""

    x: Step
    first: int

    @property
    def owner(self) -> Step:
        return self.x.owner


@dataclass(frozen=True, eq=False, repr=False)
class LastToken(Step):
    """A view that marks what follows as wanted only for each sequence's last token: a pruned head."""

    x: Step

    @property
    def owner(self) -> Step:
        return self.x.owner


@dataclass(frozen=True, eq=False, repr=False)
class Summand(Step):
    """A function of `x` whose kernel can add its result to `onto` as it stores it."""

    x: Step
    onto: Step | None = field(default=None, kw_only=True)

    @property
    def overwritten(self) -> Step | None:
        return self.onto


@dataclass(frozen=True, eq=False, repr=False)
class Project(Summand):
    """scale * activation(x W + bias), times x U + up_bias if there is an up half."""

    weight: Weight
    bias: Array | None = None
    activation: Activation = Activation.none
    scale: float = 1.0
    up: Weight | None = None
    up_bias: Array | None = None

    @property
    def parts(self) -> Parts:
        return (self.weight,) if self.up is None else (self.weight, self.up)


@dataclass(frozen=True, eq=False, repr=False)
class Normalize(Summand):
    norm: Norm


@dataclass(frozen=True, eq=False, repr=False)
class Map(Summand):
    """scale * activation(input_scale * x) * factor"""

    activation: Activation = Activation.none
    input_scale: float = 1.0
    scale: float = 1.0
    factor: Step | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Rotate(Step):
    """Rotates the first `num_heads` heads of `x`, and leaves the other columns as they are."""

    x: Step
    tables: tuple[str, str]  # the names of the cosines and the sines
    num_heads: int
    head_size: int
    interleaved: bool

    @property
    def overwritten(self) -> Step | None:
        return self.x


@dataclass(frozen=True, eq=False, repr=False)
class Attend(Step):
    queries: Step
    keys: Step
    values: Step
    node: Node  # which names the cache and the lengths
    head_shape: tuple[int, int]  # KV heads and their size
    scale: float
    softcap: float
    window: int  # 0 for none
    sinks: Array | None


def in_order(results: list[Step]) -> list[Step]:
    """The steps that the results depend on. Those that were fused into others drop out here."""
    found, pending = set(results), list(results)
    while pending:
        new = set(pending.pop().inputs) - found
        found |= new
        pending += new
    return sorted(found, key=lambda step: step.serial)
