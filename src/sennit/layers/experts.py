"""A mixture of experts: a router, the experts as two grouped matmuls, and perhaps a shared expert."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from sennit.checkpoint import Config
from sennit.layers.linear import Linear, Residual
from sennit.layers.mlp import Mlp
from sennit.program import ops
from sennit.program.buffers import Buffer
from sennit.program.formats import Activation, Array, DType, Encoding, Matrix, MatrixRows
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
    group_experts: int = 2  # a group is as good as this many of its best experts together
    scale: float = 1.0
    epsilon: float = 1e-20  # added to the sum that renormalizes
    weigh_inputs: bool = False  # else the experts' results

    @classmethod
    def biased_sigmoid(cls, config: Config) -> Routing:
        """DeepSeek V3's, in the spelling of any family that has adopted it."""
        return cls(
            experts=config.integer("num_experts", "num_local_experts", "n_routed_experts"),
            top_k=config.integer("num_experts_per_token", "num_experts_per_tok"),
            renormalize=config.flag("moe_renormalize", "norm_topk_prob", default=True),
            sigmoid=True,
            has_bias=True,
            groups=config.integer("num_expert_group", "n_group", default=1),
            top_groups=config.integer("topk_group", default=1),
            scale=config.number("routed_scaling_factor", default=1.0),
        )


def router(scope: Scope, hidden: int, parts: Mapping[str, int], *, bias: bool = False) -> Linear:
    """A rounded logit can change a token's experts, so a router is always fp32."""
    return Linear.fused(scope, hidden, parts, bias=bias, encoding=Encoding(DType.float32))


class ExpertMlps:
    """An MLP for each expert, which runs on that expert's rows."""

    def __init__(
        self,
        scope: Scope,
        count: int,
        hidden: int,
        width: int,
        activation: Activation,
        *,
        gated: bool = True,
        bias: bool = False,
    ) -> None:
        weights, self._activation = scope.weights, activation
        kinds = ("gate", "up", "down") if gated else ("up", "down")

        def encoding_of(*kinds: str) -> Encoding:
            names = (scope.name(f"{index}.{kind}_proj.weight") for index in range(count) for kind in kinds)
            return weights.matrix_encoding(names)

        first, up, down = (encoding_of(kind) for kind in (kinds[0], "up", "down"))
        if not any(each.dtype.is_quantized for each in (first, up, down)):
            first = up = down = encoding_of(*kinds)
        elif first != up:
            first, up = (each if each.dtype.is_quantized else Encoding(DType.float32) for each in (first, up))
        # One gated matrix, unless its halves differ. Both then read the same float32 rows.
        self.first = weights.new_matrix(first, width, hidden, count, gated=gated and first == up)
        self._up = None if first == up else weights.new_matrix(up, width, hidden, count)
        self._down = weights.new_matrix(down, hidden, width, count)
        places = {
            "gate": MatrixRows(self.first),
            "up": MatrixRows(self._up) if self._up else MatrixRows(self.first, up=gated),
            "down": MatrixRows(self._down),
        }
        matrices = dict.fromkeys(place.matrix for place in places.values()) if bias else {}
        self._biases = {each: weights.new_floats(1 + each.gated, count * each.outputs) for each in matrices}
        for index in range(count):
            for kind in kinds:
                place, name = places[kind]._replace(group=index), f"{index}.{kind}_proj"
                outputs = place.matrix.outputs
                scope.rows(f"{name}.weight", outputs, place)
                if bias:
                    by_expert = self._biases[place.matrix][int(place.up)].reshape(count, outputs)
                    scope.floats(f"{name}.bias", outputs, into=by_expert[index])

    def __call__(self, recorder: Recorder, x: Buffer, offsets: Buffer) -> Buffer:
        down, rows = self._down, x.storage.rows
        inner = recorder.buffer(down.inputs, recorder.input_dtype(down), rows=rows)
        results = recorder.buffer(down.outputs, rows=rows)

        def multiply(x: Buffer, matrix: Matrix, out: Buffer, activation: Activation) -> None:
            bias, is_up = self._biases.get(matrix), matrix is self._up
            recorder.add(
                ops.Linear(x, matrix, out, bias, activation, offsets=offsets, multiply=is_up, label="experts")
            )

        multiply(x, self.first, inner, self._activation)
        if self._up is not None:
            is_clamped = self._activation is Activation.clamped_gate
            multiply(x, self._up, inner, Activation.clamped_up if is_clamped else Activation.none)
        multiply(inner, down, results, Activation.none)
        return results


class RoutedExperts:
    """Sends each row to the experts that its logits choose, and adds their weighted results."""

    def __init__(
        self, scope: Scope, routing: Routing, mlps: ExpertMlps, expert_scales: Array | None = None
    ) -> None:
        self._routing, self._mlps, self._expert_scales = routing, mlps, expert_scales
        self._bias = (
            scope.floats("gate.e_score_correction_bias", routing.experts) if routing.has_bias else None
        )

    def __call__(self, recorder: Recorder, logits: Buffer, x: Buffer, residual: Residual) -> None:
        routing, first = self._routing, self._mlps.first
        inputs = recorder.buffer(
            first.inputs, recorder.input_dtype(first), rows=recorder.max_rows * routing.top_k
        )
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
                group_experts=routing.group_experts,
                epsilon=routing.epsilon,
                expert_scales=self._expert_scales,
            )
        )
        results = self._mlps(recorder, inputs, offsets)
        result_weights = None if routing.weigh_inputs else weights
        recorder.add(ops.Combine(results, places, result_weights, residual.stream, residual.scale))


class Experts:
    """The usual layer: one input for the router, the gated experts and the shared one."""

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
        bias: bool = False,  # of the router and of each expert's matrices
    ) -> None:
        self._shared = shared
        parts = {"gate": routing.experts, **({"shared_expert_gate": 1} if gate_shared else {})}
        self.entry = router(scope, hidden, parts, bias=bias)
        mlps = ExpertMlps(scope / "experts", routing.experts, hidden, width, activation, bias=bias)
        self._routed = RoutedExperts(scope, routing, mlps)

    def __call__(self, recorder: Recorder, x: Buffer, residual: Residual) -> None:
        logits, *shared_gate = self.entry.split(self.entry(recorder, x))
        self._routed(recorder, logits, x, residual)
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
