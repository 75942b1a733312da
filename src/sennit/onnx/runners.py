"""The two kinds of graph that a session runs: a whole decoder, and attention alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sennit.backends.cpu import CpuBackend
from sennit.errors import CheckpointError, InvalidArgumentError
from sennit.onnx.graph import Graph
from sennit.onnx.host import HOST_RULES, Host
from sennit.onnx.lowering import lower
from sennit.onnx.matrices import declare_matrix, tensors_of
from sennit.onnx.recording import Recording
from sennit.onnx.steps import Attend, Step
from sennit.onnx.support import ATTENTION, ATTENTION_ATTRIBUTES, ATTENTION_OPTIONS, Rule, refuse_unsupported
from sennit.ops import group_query_attention
from sennit.ops.bound import BoundBuffer, Lengths, Span, rotary_tables
from sennit.ops.runtime import on_pool
from sennit.program import ops
from sennit.program.buffers import Bound, Buffer
from sennit.program.formats import FLOAT_TYPES, Array, DType, PageLayout, Precision, Window
from sennit.program.protocols import Backend, Executor
from sennit.program.recorder import Recorder
from sennit.program.step import StepInput
from sennit.weights.weights import Weights

Tensors = Mapping[str, Array]
_QUERY_SEQLENS = 16
_ATTENTION_RULE = Rule(group_query_attention, ATTENTION_ATTRIBUTES, (*range(12), _QUERY_SEQLENS), range(3))


class AttentionRunner:
    """One GroupQueryAttention node, after any nodes that NumPy can evaluate."""

    @staticmethod
    def accepts(graph: Graph) -> bool:
        nodes = [node for node in graph.nodes if node.op == ATTENTION]
        return len(nodes) == 1 and nodes[0].input(0) in graph.inputs

    def __init__(self, graph: Graph, backend: CpuBackend) -> None:
        refuse_unsupported(graph, {**HOST_RULES, ATTENTION: _ATTENTION_RULE}.get)
        [self._node] = [node for node in graph.nodes if node.op == ATTENTION]
        others = [node for node in graph.nodes if node is not self._node]
        known = {"", *graph.inputs, *graph.constants, *(name for node in others for name in node.outputs)}
        strays = {name for node in graph.nodes for name in node.inputs} - known
        if strays := strays | graph.outputs.keys() - set(self._node.outputs):
            raise CheckpointError(f"the graph's {min(strays)!r} isn't an input or an output of its attention")
        if missing := {"num_heads", "kv_num_heads"} - self._node.attributes.keys():
            raise CheckpointError(f"the GroupQueryAttention node has no {min(missing)}; add that attribute")
        if not (self._node.input(5) and self._node.input(6)):
            raise CheckpointError(
                "the GroupQueryAttention node lacks seqlens_k or total_sequence_length; give it inputs 5 and 6"
            )
        self._host, self._pool = Host(graph, others), backend.thread_pool

    def run(self, names: Sequence[str], feeds: Tensors, in_place: bool) -> Tensors:
        node, values = self._node, self._host.evaluate(feeds)
        inputs = [values.optional(node.input(index)) for index in range(12)]
        with on_pool(self._pool):
            results = _ATTENTION_RULE.apply(
                *inputs,
                **{name: value for name, value in node.attributes.items() if name in ATTENTION_OPTIONS},
                query_seqlens=values.optional(node.input(_QUERY_SEQLENS)),
                present_key=inputs[3] if in_place else None,
                present_value=inputs[4] if in_place else None,
            )
        return dict(zip(node.outputs, results, strict=False))


@dataclass(frozen=True)
class _Piece:
    """Part of a row's new tokens, with where they lie in the call's row and in the step."""

    span: Span
    columns: slice
    rows: slice


def _steps(spans: Sequence[Span], max_tokens: int) -> Iterator[list[_Piece]]:
    pieces, used = [], 0
    for span in spans:
        start = span.start
        while count := min(span.end - start, max_tokens - used):
            columns = slice(start - span.start, start - span.start + count)
            pieces.append(_Piece(Span(span.row, start, start + count), columns, slice(used, used + count)))
            start, used = start + count, used + count
            if used == max_tokens:
                yield pieces
                pieces, used = [], 0
    if pieces:
        yield pieces


class DecoderRunner:
    """Its programs are compiled once. Each call binds its own caches, and runs a step for each chunk of tokens."""

    def __init__(self, graph: Graph, backend: Backend, max_tokens: int) -> None:
        self._graph, self._backend, self._max_tokens = graph, backend, max_tokens
        self._lowered = lowered = lower(graph)
        self._head_sizes = lowered.rotary_head_sizes
        if len({layer.node.inputs[5:7] for layer in lowered.layers}) > 1:
            raise CheckpointError("the graph's layers take different lengths; expected one seqlens_k for all")
        tensors = tensors_of(lowered.matrices)
        precision = Precision(DType.float32, DType.float32, as_stored=True)
        weights = Weights(backend, precision, tensors)
        self.matrices = {parts: declare_matrix(weights, parts) for parts in lowered.matrices}
        if weights.num_bytes > (available := backend.available_memory()):
            raise CheckpointError(f"the weights need {weights.num_bytes} bytes and {available} are available")
        head = lowered.pruned_head
        body = lowered.steps[: len(lowered.steps) - len(head) + bool(head)]
        self._body = self._compile([], body)
        self._head = self._compile(head[:1], head[1:]) if head else None
        weights.load(tensors)

    def _compile(self, given: list[Step], steps: list[Step]) -> Executor:
        """The program's inputs and outputs are named by their steps."""
        recorder = Recorder(self._backend, self._max_tokens)
        recording = Recording(recorder, self, {step: recorder.input(step, step.width) for step in given})
        kept = [*self._lowered.results.values(), *self._lowered.pruned_head[:1]]
        list(recording.record(steps, kept))
        recorder.outputs.update({step: recording.buffers[step] for step in kept if step in recording.buffers})
        return self._backend.compile(recorder.program())

    def rotary_rows(self, recorder: Recorder, tables: tuple[str, str]) -> Buffer:
        return recorder.input(tables, 2 * self._lowered.host.table_width(tables[0]))

    def attend(
        self, recorder: Recorder, step: Attend, queries: Buffer, keys: Buffer, values: Buffer, out: Buffer
    ) -> None:
        heads, size = step.head_shape
        layout = PageLayout(FLOAT_TYPES[self._cache_dtype(step)], heads, size, size)
        pages, window = Bound(self._lowered.layers.index(step)), Window(step.window)
        recorder.add(ops.WriteCache(keys, values, pages, layout))
        recorder.add(ops.Attention(queries, out, pages, layout, step.scale, window, step.softcap, step.sinks))

    def run(self, names: Sequence[str], feeds: Tensors, in_place: bool) -> Tensors:
        lowered, values = self._lowered, self._lowered.host.evaluate(feeds)
        ids = self._token_ids(feeds)
        lengths = Lengths.read(ids.shape, *(values[name] for name in lowered.layers[0].node.inputs[5:7]))
        tables = {
            pair: rotary_tables(values[pair[0]], values[pair[1]], size, max(lengths.total, lengths.longest))
            for pair, size in self._head_sizes.items()
        }
        caches = [self._cache(layer, feeds, lengths, in_place) for layer in lowered.layers]
        buffers = [buffer for pair in caches for buffer in pair]
        BoundBuffer.require_separate(buffers)
        wanted = {name: step for name, step in lowered.results.items() if name in names}
        pruned = {name: step for name, step in wanted.items() if step in lowered.pruned_head}
        outputs = {
            name: np.zeros(
                (len(ids), 1 if name in pruned else ids.shape[1], step.width), self._graph.outputs[name].dtype
            )
            for name, step in wanted.items()
        }

        for buffer in buffers:
            buffer.open()
        for pieces in _steps(lengths.spans, self._max_tokens):
            self._run_body(pieces, ids, caches, tables)
            for name in wanted.keys() - pruned.keys():
                rows = self._body.read(wanted[name], pieces[-1].rows.stop)
                for piece in pieces:
                    outputs[name][piece.span.row, piece.columns] = rows[piece.rows]
            finished = [piece for piece in pieces if piece.span.end == lengths.spans[piece.span.row].end]
            if pruned and finished:
                head = self._run_head([piece.rows.stop - 1 for piece in finished])
                for name, step in pruned.items():
                    outputs[name][[piece.span.row for piece in finished], 0] = head.read(step, len(finished))
        for buffer in buffers:
            buffer.close()
        for layer, cache in zip(lowered.layers, caches, strict=True):
            outputs.update(zip(layer.node.outputs[1:], (buffer.present for buffer in cache), strict=False))
        return outputs

    def _run_body(
        self,
        pieces: list[_Piece],
        ids: Array,
        caches: list[list[BoundBuffer]],
        tables: Mapping[tuple[str, str], tuple[Array, Array]],
    ) -> None:
        step = StepInput.empty()
        for seat, piece in enumerate(pieces):
            row = piece.span.row
            step.add_arrival(seat, {})
            step.add_sequence(seat, ids[row, piece.columns].tolist(), piece.span.start)
            step.bindings.append([(keys.rows(row), values.rows(row)) for keys, values in caches])
        positions = np.concatenate([np.arange(piece.span.start, piece.span.end) for piece in pieces])
        for names, (cos, sin) in tables.items():
            self._body.write(names, np.hstack([cos[positions], sin[positions]]))
        self._body.run(step)

    def _run_head(self, rows: list[int]) -> Executor:
        """The pruned head, on these rows of the step that has just run."""
        assert self._head is not None
        start = self._lowered.pruned_head[0]
        self._head.write(start, self._body.read(start, rows[-1] + 1)[rows])
        step = StepInput.empty()
        step.add_arrival(0, {})
        step.add_sequence(0, [0] * len(rows), 0)
        self._head.run(step)
        return self._head

    def _token_ids(self, feeds: Tensors) -> Array:
        name, count = self._lowered.lookup.ids, self._lowered.lookup.table.outputs
        ids = feeds[name]
        if ids.ndim != 2 or not ids.size or ids.dtype.kind != "i":
            raise InvalidArgumentError(
                f"{name} has shape {list(ids.shape)}; expected integers [batch, tokens], at least one", name
            )
        if (strays := ids[(ids < 0) | (ids >= count)]).size:
            raise InvalidArgumentError(f"{name} holds {strays[0]}; expected ids from 0 to {count - 1}", name)
        return ids

    def _cache_dtype(self, layer: Attend) -> np.dtype[np.generic]:
        past = self._graph.inputs[layer.node.inputs[3]]
        if past.dtype not in FLOAT_TYPES:
            raise CheckpointError(f"the graph's {past.name!r} is a {past.type}; expected float or float16")
        return past.dtype

    def _cache(self, layer: Attend, feeds: Tensors, lengths: Lengths, in_place: bool) -> list[BoundBuffer]:
        window = layer.window if layer.node.attributes.get("sliding_window_cache") else 0
        geometry = lengths, layer.head_shape, self._cache_dtype(layer), window
        return [
            BoundBuffer(name, feeds[name], feeds[name] if in_place else None, *geometry)
            for name in layer.node.inputs[3:5]
        ]
