"""Records steps as a program. A buffer is reused, or updated in place, once its last reader has run."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import singledispatchmethod
from typing import Protocol

import numpy as np

from sennit.layers.linear import Linear, Residual
from sennit.onnx.matrices import Parts
from sennit.onnx.steps import Attend, Columns, LastToken, Lookup, Map, Normalize, Project, Rotate, Step
from sennit.program import ops
from sennit.program.buffers import Buffer
from sennit.program.formats import Matrix
from sennit.program.recorder import Recorder


class Context(Protocol):
    """What differs between a session, which binds a caller's buffers, and the engine, which has pages."""

    @property
    def matrices(self) -> Mapping[Parts, Matrix]: ...

    def rotary_rows(self, recorder: Recorder, tables: tuple[str, str]) -> Buffer:
        """A buffer that will hold [cos | sin] for each token."""

    def attend(
        self, recorder: Recorder, step: Attend, queries: Buffer, keys: Buffer, values: Buffer, out: Buffer
    ) -> None: ...


class Recording:
    def __init__(
        self, recorder: Recorder, context: Context, given: Mapping[Step, Buffer] | None = None
    ) -> None:
        self.buffers: dict[Step, Buffer] = dict(given or {})
        self._recorder, self._context = recorder, context
        self._spare: defaultdict[int, list[Buffer]] = defaultdict(list)

    def record(self, steps: Sequence[Step], kept: Collection[Step]) -> Iterator[Step]:
        """Yields each step once it is recorded. The buffers of `kept` hold their values to the end."""
        last_readers = {x.owner: step for step in steps if step.owner is step for x in step.inputs}
        for step in kept:
            last_readers.pop(step.owner, None)
        for step in steps:
            if isinstance(step, Columns):
                self.buffers[step] = self.buffers[step.x].columns(step.first, step.first + step.width)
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
                    out = spare.pop() if spare else self._recorder.buffer(step.width)
                    if base is not None:
                        self._recorder.add(ops.Map(self.buffers[base], out, label="copy"))
                with self._recorder.temporaries():
                    self._record(step, out)
                self.buffers[step] = out
                for owner in finished:
                    self._spare[owner.width].append(self.buffers[owner])
            yield step

    @singledispatchmethod
    def _record(self, step: Step, out: Buffer) -> None:
        raise TypeError(f"{type(step).__name__} has no kernel")

    @_record.register
    def _(self, step: Lookup, out: Buffer) -> None:
        self._recorder.add(ops.Embed(self._context.matrices[step.parts], out, step.scale))

    @_record.register
    def _(self, step: Project, out: Buffer) -> None:
        biases = [step.bias, step.up_bias][: len(step.parts)]
        filled = np.stack([np.zeros(step.width, np.float32) if bias is None else bias for bias in biases])
        has_bias = any(bias is not None for bias in biases)
        linear = Linear(self._context.matrices[step.parts], filled if has_bias else None, step.activation)
        if step.onto is None:
            linear(self._recorder, self.buffers[step.x], out, step.scale)
        else:
            linear.add_to(self._recorder, self.buffers[step.x], Residual(out, step.scale))

    @_record.register
    def _(self, step: Normalize, out: Buffer) -> None:
        step.norm(self._recorder, self.buffers[step.x], out, accumulate=step.onto is not None)

    @_record.register
    def _(self, step: Map, out: Buffer) -> None:
        factor = None if step.factor is None else self.buffers[step.factor]
        x, accumulate = self.buffers[step.x], step.onto is not None
        self._recorder.add(
            ops.Map(x, out, step.activation, step.input_scale, step.scale, factor, accumulate=accumulate)
        )

    @_record.register
    def _(self, step: Rotate, out: Buffer) -> None:
        table = self._context.rotary_rows(self._recorder, step.tables)
        heads = out.columns(0, step.num_heads * step.head_size)
        self._recorder.add(ops.Rotate(heads, table, step.head_size, interleaved=step.interleaved))

    @_record.register
    def _(self, step: Attend, out: Buffer) -> None:
        buffers = self.buffers
        self._context.attend(
            self._recorder, step, buffers[step.queries], buffers[step.keys], buffers[step.values], out
        )
