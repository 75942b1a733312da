"""Records steps as a plan. A buffer is reused, or updated in place, once its last reader has run."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import singledispatchmethod
from typing import Protocol

import numpy as np

from sennit._native import Matrix
from sennit.layers.linear import Linear, Residual
from sennit.onnx.matrices import Parts
from sennit.onnx.steps import Attend, Columns, LastToken, Lookup, Map, Normalize, Project, Rotate, Step
from sennit.plan.formats import Array
from sennit.plan.recorder import Recorder


class Context(Protocol):
    """What differs between a session, which binds a caller's buffers, and the engine, which has pages."""

    @property
    def matrices(self) -> Mapping[Parts, Matrix]: ...

    def rotary_rows(self, plan: Recorder, tables: tuple[str, str]) -> Array:
        """A buffer that will hold [cos | sin] for each token."""

    def attend(
        self, plan: Recorder, step: Attend, queries: Array, keys: Array, values: Array, out: Array
    ) -> None: ...


class Recording:
    def __init__(self, plan: Recorder, context: Context, given: Mapping[Step, Array] | None = None) -> None:
        self.buffers: dict[Step, Array] = dict(given or {})
        self._plan, self._context = plan, context
        self._spare: defaultdict[int, list[Array]] = defaultdict(list)

    def record(self, steps: Sequence[Step], kept: Collection[Step]) -> Iterator[Step]:
        """Yields each step once it is recorded. The buffers of `kept` hold their values to the end."""
        last_readers = {x.owner: step for step in steps if step.owner is step for x in step.inputs}
        for step in kept:
            last_readers.pop(step.owner, None)
        for step in steps:
            if isinstance(step, Columns):
                self.buffers[step] = self.buffers[step.x][:, step.first : step.first + step.width]
            elif isinstance(step, LastToken):
                self.buffers[step] = self.buffers[step.x]
            else:
                owners = [x.owner for x in step.inputs]
                finished = [owner for owner in dict.fromkeys(owners) if last_readers.get(owner) is step]
                if (base := step.overwritten) is not None and base in finished and owners.count(base) == 1:
                    finished.remove(base)
                    out = self.buffers[base]
                else:
                    spare = self._spare[step.width]
                    out = spare.pop() if spare else self._plan.buffer(step.width)
                    if base is not None:
                        self._plan.op("copy").map(self.buffers[base], out)
                with self._plan.temporaries():
                    self._record(step, out)
                self.buffers[step] = out
                for owner in finished:
                    self._spare[owner.width].append(self.buffers[owner])
            yield step

    @singledispatchmethod
    def _record(self, step: Step, out: Array) -> None:
        raise TypeError(f"{type(step).__name__} has no kernel")

    @_record.register
    def _(self, step: Lookup, out: Array) -> None:
        self._plan.op("embed").embed(self._context.matrices[step.parts], out, step.scale)

    @_record.register
    def _(self, step: Project, out: Array) -> None:
        biases = [step.bias, step.up_bias][: len(step.parts)]
        filled = np.stack([np.zeros(step.width, np.float32) if bias is None else bias for bias in biases])
        has_bias = any(bias is not None for bias in biases)
        linear = Linear(self._context.matrices[step.parts], filled if has_bias else None, step.activation)
        if step.onto is None:
            linear(self._plan, self.buffers[step.x], out, step.scale)
        else:
            linear.add_to(self._plan, self.buffers[step.x], Residual(out, step.scale))

    @_record.register
    def _(self, step: Normalize, out: Array) -> None:
        step.norm(self._plan, self.buffers[step.x], out, accumulate=step.onto is not None)

    @_record.register
    def _(self, step: Map, out: Array) -> None:
        factor = None if step.factor is None else self.buffers[step.factor]
        self._plan.op("map").map(
            self.buffers[step.x],
            out,
            step.activation,
            step.input_scale,
            step.scale,
            factor,
            step.onto is not None,
        )

    @_record.register
    def _(self, step: Rotate, out: Array) -> None:
        table = self._context.rotary_rows(self._plan, step.tables)
        heads = out[:, : step.num_heads * step.head_size]
        self._plan.op("rotary").rotate(heads, table, step.head_size, step.interleaved)

    @_record.register
    def _(self, step: Attend, out: Array) -> None:
        buffers = self.buffers
        self._context.attend(
            self._plan, step, buffers[step.queries], buffers[step.keys], buffers[step.values], out
        )
