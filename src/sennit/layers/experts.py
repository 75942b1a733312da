"""A mixture of experts: a router, the experts as two grouped matmuls, and perhaps a shared expert."""

from dataclasses import dataclass

from sennit._native import Activation, DType
from sennit.layers.linear import Linear, Residual
from sennit.layers.mlp import Mlp
from sennit.plan.formats import Array
from sennit.plan.recorder import Recorder
from sennit.plan.scope import Scope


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
        self.entry = Linear.fused(scope, hidden, parts, dtype=DType.float32)
        self._bias = (
            scope.floats("gate.e_score_correction_bias", routing.experts) if routing.has_bias else None
        )

        weights, experts = scope.weights, scope / "experts"
        dtype = weights.matrix_dtype(experts.name(f"0.{name}_proj.weight") for name in ("gate", "up", "down"))
        self._up = weights.new_matrix(dtype, width, hidden, routing.experts, gated=True)
        self._down = weights.new_matrix(dtype, hidden, width, routing.experts)
        for index in range(routing.experts):
            experts.rows(f"{index}.gate_proj.weight", width, self._up, group=index)
            experts.rows(f"{index}.up_proj.weight", width, self._up, group=index, up=True)
            experts.rows(f"{index}.down_proj.weight", hidden, self._down, group=index)

    def __call__(self, plan: Recorder, x: Array, residual: Residual) -> None:
        routing, up, down = self._routing, self._up, self._down
        logits, *shared_gate = self.entry.split(self.entry(plan, x))
        rows = plan.max_rows * routing.top_k
        inputs = plan.buffer(up.inputs, plan.input_dtype(up), rows=rows)
        inner = plan.buffer(down.inputs, plan.input_dtype(down), rows=rows)
        results = plan.buffer(down.outputs, rows=rows)
        offsets = plan.buffer(routing.experts + 1, DType.int32, rows=1)
        places, weights = plan.buffer(routing.top_k, DType.int32), plan.buffer(routing.top_k)
        plan.op("route").route(
            logits,
            x,
            inputs,
            offsets,
            places,
            weights,
            routing.sigmoid,
            routing.renormalize,
            routing.scale,
            self._bias,
            routing.groups,
            routing.top_groups,
            routing.weigh_inputs,
        )
        plan.op("experts").linear(inputs, up, inner, activation=self._activation, offsets=offsets)
        plan.op("experts").linear(inner, down, results, offsets=offsets)
        plan.op("route").combine(
            results, places, None if routing.weigh_inputs else weights, residual.stream, residual.scale
        )
        plan.count_matmul(up, routing.top_k, x)
        plan.count_matmul(down, routing.top_k)

        if self._shared is not None and shared_gate:
            [gate] = shared_gate
            plan.op("gate").map(gate, gate, Activation.sigmoid)
            result = self._shared.down(plan, self._shared.expand(plan, x))
            plan.op("gate").map(result, residual.stream, scale=residual.scale, factor=gate, accumulate=True)
        elif self._shared is not None:
            self._shared(plan, x, residual)
