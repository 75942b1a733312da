"""A mixture of experts: a router, the experts as two grouped matmuls, and perhaps a shared expert."""

from dataclasses import dataclass

from sennit.layers.linear import Linear, Residual
from sennit.layers.mlp import Mlp
from sennit.program import ops
from sennit.program.buffers import Buffer
from sennit.program.formats import Activation, DType, Encoding, MatrixRows
from sennit.program.recorder import Recorder
from sennit.weights.scope import Scope


@dataclass(frozen=True)
class Routing:
    experts: int
    top_k: int
    renormalize: bool = True  # the chosen experts' weights sum to one
    sigmoid: bool = False  # else softmax
    has_bias: bool = False
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    weigh_inputs: bool = False  # else the experts' results


class Experts:
    def __init__(
        self,
        scope: Scope,
        hidden: int,
        width: int,
        activation: Activation,
        routing: Routing,
        shared: Mlp | None = None,
        *,
        gate_shared: bool = False,
    ) -> None:
        self._routing, self._activation, self._shared = routing, activation, shared
        # A rounded logit can change a token's experts, so the router is always fp32.
        parts = {"gate": routing.experts, **({"shared_expert_gate": 1} if gate_shared else {})}
        self.entry = Linear.fused(scope, hidden, parts, encoding=Encoding(DType.float32))
        self._bias = (
            scope.floats("gate.e_score_correction_bias", routing.experts) if routing.has_bias else None
        )

        weights, experts = scope.weights, scope / "experts"

        def encoding_of(*kinds: str) -> Encoding:
            names = (
                experts.name(f"{index}.{kind}_proj.weight")
                for index in range(routing.experts)
                for kind in kinds
            )
            return weights.matrix_encoding(names)

        gate, up, down = (encoding_of(kind) for kind in ("gate", "up", "down"))
        if not any(each.dtype.is_quantized for each in (gate, up, down)):
            gate = up = down = encoding_of("gate", "up", "down")
        elif gate != up:
            gate, up = (each if each.dtype.is_quantized else Encoding(DType.float32) for each in (gate, up))
        # One gated matrix, unless its halves differ. Both then read the same float32 rows.
        self._gate = weights.new_matrix(gate, width, hidden, routing.experts, gated=gate == up)
        self._up = None if gate == up else weights.new_matrix(up, width, hidden, routing.experts)
        self._down = weights.new_matrix(down, hidden, width, routing.experts)
        for index in range(routing.experts):
            up_rows = MatrixRows(self._up, index) if self._up else MatrixRows(self._gate, index, up=True)
            experts.rows(f"{index}.gate_proj.weight", width, MatrixRows(self._gate, index))
            experts.rows(f"{index}.up_proj.weight", width, up_rows)
            experts.rows(f"{index}.down_proj.weight", hidden, MatrixRows(self._down, index))

    def __call__(self, recorder: Recorder, x: Buffer, residual: Residual) -> None:
        routing, first, down = self._routing, self._gate, self._down
        logits, *shared_gate = self.entry.split(self.entry(recorder, x))
        rows = recorder.max_rows * routing.top_k
        inputs = recorder.buffer(first.inputs, recorder.input_dtype(first), rows=rows)
        inner = recorder.buffer(down.inputs, recorder.input_dtype(down), rows=rows)
        results = recorder.buffer(down.outputs, rows=rows)
        offsets = recorder.buffer(routing.experts + 1, DType.int32, rows=1)
        places, weights = recorder.buffer(routing.top_k, DType.int32), recorder.buffer(routing.top_k)
        recorder.add(
            ops.Route(
                logits,
                x,
                sorted=inputs,
                offsets=offsets,
                places=places,
                weights=weights,
                sigmoid=routing.sigmoid,
                renormalize=routing.renormalize,
                scale=routing.scale,
                bias=self._bias,
                groups=routing.groups,
                top_groups=routing.top_groups,
                weigh_inputs=routing.weigh_inputs,
            )
        )
        recorder.add(
            ops.Linear(inputs, first, inner, activation=self._activation, offsets=offsets, label="experts")
        )
        if self._up is not None:
            recorder.add(ops.Linear(inputs, self._up, inner, offsets=offsets, multiply=True, label="experts"))
        recorder.add(ops.Linear(inner, down, results, offsets=offsets, label="experts"))
        result_weights = None if routing.weigh_inputs else weights
        recorder.add(ops.Combine(results, places, result_weights, residual.stream, residual.scale))

        if self._shared is not None and shared_gate:
            [gate] = shared_gate
            recorder.add(ops.Map(gate, gate, Activation.sigmoid, label="gate"))
            result = self._shared.down(recorder, self._shared.expand(recorder, x))
            recorder.add(
                ops.Map(
                    result, residual.stream, scale=residual.scale, factor=gate, accumulate=True, label="gate"
                )
            )
        elif self._shared is not None:
            self._shared(recorder, x, residual)
