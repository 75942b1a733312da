"""Projections, several of which may share one matmul, and embedding tables."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from sennit.program import ops
from sennit.program.buffers import Buffer
from sennit.program.formats import Activation, Array, Encoding, Matrix, MatrixRows
from sennit.program.recorder import Recorder
from sennit.weights.scope import Scope


@dataclass(frozen=True)
class Residual:
    """Where a block's branch adds its result, and with what factor."""

    stream: Buffer
    scale: float = 1.0


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    bias: Array | None = None
    activation: Activation = Activation.none
    widths: tuple[int, ...] = ()  # of the fused parts
    rest: Linear | None = None  # the last outputs, where they have another encoding
    up: Linear | None = None  # the half that multiplies this gate, likewise

    @classmethod
    def fused(
        cls,
        scope: Scope,
        inputs: int,
        parts: Mapping[str, int],
        *,
        bias: bool | tuple[str, ...] = False,
        activation: Activation = Activation.none,
        encoding: Encoding | None = None,
        num_precise: int = 0,
    ) -> Linear:
        """The named projections of one input, side by side.

        `bias` may name the parts that have one. The last `num_precise` parts aren't quantized at load.
        Neighbours share a matrix if their encodings agree.
        """
        weights, names = scope.weights, list(parts)
        if encoding is None:
            tensors = [scope.name(f"{name}.weight") for name in names]
            encodings = [
                weights.block_encoding(tensor, is_precise=index >= len(names) - num_precise)
                for index, tensor in enumerate(tensors)
            ]
            count = next((index for index, each in enumerate(encodings) if each != encodings[0]), len(names))
            encoding = encodings[0] or weights.float_encoding(tensors[:count])
            if count < len(names):
                run, others = (
                    {name: parts[name] for name in each} for each in (names[:count], names[count:])
                )
                rest = cls.fused(
                    scope, inputs, others, bias=bias, activation=activation, num_precise=num_precise
                )
                leading = cls.fused(scope, inputs, run, bias=bias, activation=activation, encoding=encoding)
                return replace(leading, widths=tuple(parts.values()), rest=rest)
        outputs = sum(parts.values())
        matrix = weights.new_matrix(encoding, outputs, inputs)
        biases = weights.new_floats(outputs) if bias else None
        first = 0
        for name, width in parts.items():
            scope.rows(f"{name}.weight", width, MatrixRows(matrix, first=first))
            if biases is not None and (isinstance(bias, bool) or name in bias):
                scope.floats(f"{name}.bias", width, into=biases[first : first + width])
            first += width
        return cls(matrix, biases, activation, tuple(parts.values()))

    @classmethod
    def gated(
        cls, scope: Scope, inputs: int, width: int, activation: Activation, *, bias: bool = False
    ) -> Linear:
        """activation(gate_proj(x)) * up_proj(x)"""
        weights, names = scope.weights, ("gate_proj", "up_proj")
        if len({weights.block_encoding(scope.name(f"{name}.weight")) for name in names}) > 1:
            gate = cls.fused(scope, inputs, {"gate_proj": width}, bias=bias, activation=activation)
            return replace(gate, up=cls.fused(scope, inputs, {"up_proj": width}, bias=bias))
        encoding = weights.matrix_encoding(scope.name(f"{name}.weight") for name in names)
        matrix = weights.new_matrix(encoding, width, inputs, gated=True)
        biases = weights.new_floats(2, width) if bias else None
        for half, name in enumerate(names):
            scope.rows(f"{name}.weight", width, MatrixRows(matrix, up=bool(half)))
            if biases is not None:
                scope.floats(f"{name}.bias", width, into=biases[half])
        return cls(matrix, biases, activation)

    def input_buffer(self, recorder: Recorder) -> Buffer:
        """A buffer that this projection can read without a conversion."""
        return recorder.buffer(self.matrix.inputs, recorder.input_dtype(self.matrix))

    def __call__(
        self, recorder: Recorder, x: Buffer, out: Buffer | None = None, scale: float = 1.0
    ) -> Buffer:
        out = recorder.buffer(sum(self.widths) or self.matrix.outputs) if out is None else out
        self.record(recorder, x, out, scale, accumulate=False)
        return out

    def add_to(self, recorder: Recorder, x: Buffer, residual: Residual) -> None:
        self.record(recorder, x, residual.stream, residual.scale, accumulate=True)

    def split(self, out: Buffer) -> list[Buffer]:
        return out.split(self.widths)

    def record(
        self,
        recorder: Recorder,
        x: Buffer,
        out: Buffer,
        scale: float,
        *,
        accumulate: bool = False,
        multiply: bool = False,
    ) -> None:
        matrix = self.matrix
        if self.rest is not None:
            self.rest.record(recorder, x, out.columns(matrix.outputs), scale, accumulate=accumulate)
            out = out.columns(0, matrix.outputs)
        rows = recorder.cast(x, recorder.input_dtype(matrix))
        label = f"linear {matrix.inputs} x {matrix.outputs * (1 + matrix.gated)}"
        recorder.add(
            ops.Linear(
                rows,
                matrix,
                out,
                self.bias,
                self.activation,
                scale,
                accumulate=accumulate,
                multiply=multiply,
                label=label,
            )
        )
        if self.up is not None:
            self.up.record(recorder, x, out, 1.0, multiply=True)


class Embedding:
    """The table is packed like any matrix, so that a tied output head is the same memory."""

    def __init__(self, scope: Scope, name: str, count: int, width: int, scale: float = 1.0) -> None:
        self.as_head = Linear.fused(scope, width, {name: count})
        self._scale = scale

    def __call__(self, recorder: Recorder) -> Buffer:
        out = recorder.buffer(self.as_head.matrix.inputs)
        recorder.add(ops.Embed(self.as_head.matrix, out, self._scale))
        return out

    def add_positions(self, recorder: Recorder, hidden: Buffer) -> None:
        recorder.add(ops.Embed(self.as_head.matrix, hidden, add_positions=True))
