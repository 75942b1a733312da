"""An export as one of the engine's models: its attention runs on the paged cache."""

import itertools
from collections import Counter
from collections.abc import Mapping

import numpy as np

from sennit._native import DType, ThreadPool
from sennit.cache.specs import Window
from sennit.checkpoint import Config, TensorSource
from sennit.checkpoint.export import ExportConfig
from sennit.errors import CheckpointError, InvalidArgumentError
from sennit.layers.attention import KvCache
from sennit.onnx.graph import read_graph
from sennit.onnx.host import Values
from sennit.onnx.lowering import lower
from sennit.onnx.matrices import declare_matrix, tensors_of
from sennit.onnx.recording import Recording
from sennit.onnx.steps import Attend, Normalize, Step, in_order
from sennit.ops.bound import rotary_tables
from sennit.plan.formats import Array
from sennit.plan.packer import Packer
from sennit.plan.recorder import Recorder
from sennit.plan.scope import Scope


def _chain_behind(step: Step) -> list[Step]:
    """Steps of one input each that end in `step`, after the state of the residual stream that they start from."""
    chain = [step]
    while len(inputs := chain[0].inputs) == 1:
        chain.insert(0, inputs[0])
    return chain


class ExportedDecoder:
    def __init__(self, config: ExportConfig, max_model_len: int | None) -> None:
        self.config: Config = config
        decoder = config.section("decoder")
        self._program = program = lower(read_graph(config.graph_path))
        name = decoder.section("outputs").text("logits", default="logits")
        if name not in program.results:
            raise CheckpointError(f"the graph has no output {name!r}; export the model with its head")
        last_state, *self._head = _chain_behind(program.results[name])
        self._states = [*(_chain_behind(layer.queries)[0] for layer in program.layers), last_state]
        self._body = in_order([last_state])
        self.vocab_size, self.hidden_size = program.results[name].width, last_state.width
        self.num_layers = len(program.layers)
        if not (
            self._head
            and isinstance(self._head[0], Normalize)
            and self._states == [step for step in self._body if step in set(self._states)]
            and {state.width for state in self._states} == {self.hidden_size}
            and self.vocab_size <= program.lookup.table.outputs
        ):
            raise CheckpointError(
                "the graph isn't a stack of residual blocks, a final norm and a head; "
                "run it with sennit.onnx.InferenceSession"
            )

        # As with Phi-3's longrope in any other form, max_model_len picks the rotary tables, once.
        self._mask_name = decoder.section("inputs").text("attention_mask", default="attention_mask")
        context = config.integer("context_length")
        self._evaluate(2)
        values = self._evaluate(min(max_model_len or 1, context))
        self._tables = {
            names: rotary_tables(values[names[0]], values[names[1]], head_size, 1)
            for names, head_size in program.rotary_head_sizes.items()
        }
        self.max_positions = min(
            [context, max_model_len or context, *(len(cos) for cos, _ in self._tables.values())]
        )

    def canonical(self, stored: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
        if stored:
            raise InvalidArgumentError(
                "an ONNX model's weights can't be replaced; export it and load it again"
            )
        return tensors_of(self._program.matrices)

    def declare(self, root: Scope) -> None:
        self._check_quantization(root.weights.precision.quantization)
        root.cache.declare_taps(self.num_layers + 2, 4 * self.hidden_size)
        self.matrices = {parts: declare_matrix(root.weights, parts) for parts in self._program.matrices}
        self._table_matrices = {
            names: root.weights.new_matrix(DType.float32, self.max_positions, 2 * cos.shape[1])
            for names, (cos, _) in self._tables.items()
        }
        self._caches = {}
        for layer in self._program.layers:
            heads, size = layer.head_shape
            window = Window(layer.window if layer.window < self.max_positions else 0)
            self._caches[layer] = KvCache(root, heads, size, size, window=window)

    def forward(self, plan: Recorder) -> None:
        body, last_state, final_norm = Recording(plan, self), self._states[-1], self._head[0]
        assert isinstance(final_norm, Normalize)
        for step in body.record(self._body, [last_state]):
            if step in self._states:
                plan.tap(body.buffers[step])
        hidden = body.buffers[last_state]
        plan.tap(hidden, lambda x: final_norm.norm(plan, x, plan.buffer(self.hidden_size)))
        head = Recording(plan, self, {last_state: plan.begin_head(hidden)})
        *_, logits = head.record(self._head, self._head[-1:])
        plan.op("sample").sample(head.buffers[logits])

    def rotary_rows(self, plan: Recorder, tables: tuple[str, str]) -> Array:
        matrix = self._table_matrices[tables]

        def look_up(out: Array) -> None:
            rows = np.hstack([table[: self.max_positions] for table in self._tables[tables]])
            Packer(plan.kernels, ThreadPool(1)).pack(TensorSource.from_array(rows), matrix)
            plan.op("rotary").map(plan.shared(("zeros", matrix.inputs), matrix.inputs, lambda _: None), out)
            plan.op("rotary").embed(matrix, out, add_positions=True)

        return plan.shared(tables, matrix.inputs, look_up)

    def attend(
        self, plan: Recorder, step: Attend, queries: Array, keys: Array, values: Array, out: Array
    ) -> None:
        self._caches[step].attend(plan, queries, keys, values, out, step.scale, step.softcap, step.sinks)

    def _check_quantization(self, wanted: DType | None) -> None:
        """As with a saved folder, blocks stay as they are, so only their own type may be asked for."""
        sizes: Counter[DType] = Counter()
        for part in itertools.chain(*self._program.matrices):
            if part.block_dtype is not None:
                sizes[part.block_dtype] += part.outputs * part.inputs
        if sizes and wanted is not None and wanted != (held := max(sizes, key=sizes.__getitem__)):
            raise InvalidArgumentError(
                f"quantization is {wanted.name!r}, but the model is exported in {held.name}; "
                "leave it out, or use an fp32 export",
                "quantization",
            )

    def _evaluate(self, length: int) -> Values:
        """The graph's bookkeeping for one sequence. The engine keeps the lengths, so the two must agree."""
        try:
            values = self._program.host.evaluate({self._mask_name: np.broadcast_to(np.int64(1), (1, length))})
            for layer in self._program.layers:
                if [values[name].item() for name in layer.node.inputs[5:7]] != [length - 1, length]:
                    raise ValueError(layer.node.name)
            for names in self._program.rotary_head_sizes:
                values.update({name: values[name] for name in names})
        except (ValueError, KeyError) as error:
            raise CheckpointError(
                f"the graph's lengths and rotary tables don't follow from {self._mask_name!r} as the builder's "
                "do; run it with sennit.onnx.InferenceSession"
            ) from error
        return values
