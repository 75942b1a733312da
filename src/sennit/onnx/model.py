"""An export as one of the engine's models: its attention runs on the paged cache."""

import itertools
from collections import Counter
from collections.abc import Mapping

import numpy as np

from sennit.cache.specs import Window
from sennit.checkpoint import Config, TensorSource
from sennit.checkpoint.export import ExportConfig
from sennit.errors import CheckpointError, InvalidArgumentError
from sennit.layers.attention import KvCache
from sennit.layers.taps import declare_taps
from sennit.onnx.graph import read_graph
from sennit.onnx.host import Values
from sennit.onnx.lowering import lower
from sennit.onnx.matrices import declare_matrix, tensors_of
from sennit.onnx.recording import Recording
from sennit.onnx.steps import Attend, Normalize, Step, in_order
from sennit.ops.bound import rotary_tables
from sennit.program import ops
from sennit.program.buffers import Buffer
from sennit.program.formats import DType, Encoding, MatrixRows
from sennit.program.recorder import Recorder
from sennit.weights.packer import Packer
from sennit.weights.scope import Scope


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
        self._lowered = lowered = lower(read_graph(config.graph_path))
        name = decoder.section("outputs").text("logits", default="logits")
        if name not in lowered.results:
            raise CheckpointError(f"the graph has no output {name!r}; export the model with its head")
        last_state, *self._head = _chain_behind(lowered.results[name])
        self._states = [*(_chain_behind(layer.queries)[0] for layer in lowered.layers), last_state]
        self._body = in_order([last_state])
        self.vocab_size, self.hidden_size = lowered.results[name].width, last_state.width
        self.num_layers = len(lowered.layers)
        if not (
            self._head
            and isinstance(self._head[0], Normalize)
            and self._states == [step for step in self._body if step in set(self._states)]
            and {state.width for state in self._states} == {self.hidden_size}
            and self.vocab_size <= lowered.lookup.table.outputs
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
            for names, head_size in lowered.rotary_head_sizes.items()
        }
        self.max_positions = min(
            [context, max_model_len or context, *(len(cos) for cos, _ in self._tables.values())]
        )

    def canonical(self, stored: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
        if stored:
            raise InvalidArgumentError(
                "an ONNX model's weights can't be replaced; export it and load it again"
            )
        return tensors_of(self._lowered.matrices)

    def declare(self, root: Scope) -> None:
        self._check_quantization(root.weights.precision.quantization)
        self._backend = root.weights.backend
        self.matrices = {parts: declare_matrix(root.weights, parts) for parts in self._lowered.matrices}
        self._table_matrices = {
            names: root.weights.new_matrix(Encoding(DType.float32), self.max_positions, 2 * cos.shape[1])
            for names, (cos, _) in self._tables.items()
        }
        self._caches = {}
        for layer in self._lowered.layers:
            heads, size = layer.head_shape
            window = Window(layer.window if layer.window < self.max_positions else 0)
            self._caches[layer] = KvCache(root, heads, size, size, window=window)
        self.taps = declare_taps(root, self.num_layers, self.hidden_size)

    def forward(self, recorder: Recorder) -> None:
        body, last_state, final_norm = Recording(recorder, self), self._states[-1], self._head[0]
        assert isinstance(final_norm, Normalize)
        taps = dict(zip(self._states, self.taps, strict=False))
        for step in body.record(self._body, [last_state]):
            if step in taps:
                recorder.tap(taps[step], body.buffers[step])
        hidden = body.buffers[last_state]
        recorder.tap(
            self.taps[-1], hidden, lambda x: final_norm.norm(recorder, x, recorder.buffer(self.hidden_size))
        )
        head = Recording(recorder, self, {last_state: recorder.begin_head(hidden)})
        *_, logits = head.record(self._head, self._head[-1:])
        recorder.add(ops.Sample(head.buffers[logits]))

    def rotary_rows(self, recorder: Recorder, tables: tuple[str, str]) -> Buffer:
        matrix = self._table_matrices[tables]

        def look_up(out: Buffer) -> None:
            rows = np.hstack([table[: self.max_positions] for table in self._tables[tables]])
            Packer(self._backend).pack(TensorSource.from_array(rows), MatrixRows(matrix))
            zeros = recorder.shared(("zeros", matrix.inputs), matrix.inputs, lambda _: None)
            recorder.add(ops.Map(zeros, out, label="rotary"))
            recorder.add(ops.Embed(matrix, out, add_positions=True, label="rotary"))

        return recorder.shared(tables, matrix.inputs, look_up)

    def attend(
        self, recorder: Recorder, step: Attend, queries: Buffer, keys: Buffer, values: Buffer, out: Buffer
    ) -> None:
        self._caches[step].attend(recorder, queries, keys, values, out, step.scale, step.softcap, step.sinks)

    def _check_quantization(self, wanted: DType | None) -> None:
        """As with a saved folder, blocks stay as they are, so only their own type may be asked for."""
        sizes: Counter[DType] = Counter()
        for part in itertools.chain(*self._lowered.matrices):
            if part.encoding is not None:
                sizes[part.encoding.dtype] += part.outputs * part.inputs
        if sizes and wanted is not None and wanted != (held := max(sizes, key=sizes.__getitem__)):
            raise InvalidArgumentError(
                f"quantization is {wanted.name!r}, but the model is exported in {held.name}; "
                "leave it out, or use an fp32 export",
                "quantization",
            )

    def _evaluate(self, length: int) -> Values:
        """The graph's bookkeeping for one sequence. The engine keeps the lengths, so the two must agree."""
        try:
            values = self._lowered.host.evaluate({self._mask_name: np.broadcast_to(np.int64(1), (1, length))})
            for layer in self._lowered.layers:
                if [values[name].item() for name in layer.node.inputs[5:7]] != [length - 1, length]:
                    raise ValueError(layer.node.name)
            for names in self._lowered.rotary_head_sizes:
                values.update({name: values[name] for name in names})
        except (ValueError, KeyError) as error:
            raise CheckpointError(
                f"the graph's lengths and rotary tables don't follow from {self._mask_name!r} as the builder's "
                "do; run it with sennit.onnx.InferenceSession"
            ) from error
        return values
