"""onnxruntime's interface to a graph."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sennit import validation as check
from sennit.backends.cpu import CpuBackend
from sennit.errors import CheckpointError, InvalidArgumentError, SennitError
from sennit.onnx.graph import NodeArg, read_graph
from sennit.onnx.runners import AttentionRunner, DecoderRunner
from sennit.program.formats import Array
from sennit.program.limits import MAX_STEP_TOKENS, MAX_THREADS

_PROVIDER = "CPUExecutionProvider"


class InferenceSession:
    """Runs a decoder, or a graph of one GroupQueryAttention node. Calls from several threads take turns.

    Of onnxruntime's `sess_options`, only `intra_op_num_threads` is read. Its `provider_options` and
    `run_options` are accepted and have no effect.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Any = None,
        *,
        threads: int | None = None,
        max_num_batched_tokens: int = 512,
    ) -> None:
        if providers and _PROVIDER not in [p[0] if isinstance(p, list | tuple) else p for p in providers]:
            raise check.refuse("providers", providers, f"a list that has {_PROVIDER}")
        if threads is None:
            threads = getattr(sess_options, "intra_op_num_threads", 0) or None
        backend = CpuBackend(None if threads is None else check.integer("threads", threads, 1, MAX_THREADS))
        max_tokens = check.integer("max_num_batched_tokens", max_num_batched_tokens, 1, MAX_STEP_TOKENS)
        graph = read_graph(path_or_bytes)
        self._inputs, self._outputs, self._lock = graph.inputs, graph.outputs, threading.Lock()
        try:
            is_lone = AttentionRunner.accepts(graph)
            self._runner = (
                AttentionRunner(graph, backend) if is_lone else DecoderRunner(graph, backend, max_tokens)
            )
        except SennitError:
            raise
        except ValueError as error:  # the kernels' own limits
            raise CheckpointError(f"the model can't be run: {error}") from error

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs.values())

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs.values())

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Array],
        run_options: Any = None,
        *,
        in_place: bool = False,
    ) -> list[Array]:
        """The named outputs, or all of them.

        With `in_place`, each present is bound to its past: the new rows are written into the array that was
        fed, and that array is the output.
        """
        if not isinstance(output_names, list | tuple | None):
            raise check.refuse("output_names", output_names, "a list of names, or None for all")
        names = list(output_names or self._outputs)
        for name in names:
            if not isinstance(name, str) or name not in self._outputs:
                raise check.refuse("an output's name", name, "one of those from get_outputs()")
        if not isinstance(input_feed, Mapping):
            raise check.refuse("input_feed", input_feed, "a mapping from names to NumPy arrays")
        if missing := self._inputs.keys() - input_feed.keys():
            raise InvalidArgumentError(f"the input {min(missing)!r} is missing; feed all of get_inputs()")
        for name, value in input_feed.items():
            if name not in self._inputs:
                raise check.refuse("an input's name", name, "one of those from get_inputs()")
            _check_feed(self._inputs[name], value)
        feeds = {name: np.asarray(value) for name, value in input_feed.items()}
        with self._lock:
            results = self._runner.run(names, feeds, check.flag("in_place", in_place))
        return [results[name] for name in names]


def _check_feed(declared: NodeArg, value: object) -> None:
    name, shape = declared.name, declared.shape
    if not isinstance(value, np.ndarray | np.generic):
        raise check.refuse(name, value, "a NumPy array")
    if value.dtype != declared.dtype:
        raise InvalidArgumentError(f"{name} holds {value.dtype}; expected {declared.dtype}", name)
    if shape and (  # a graph may leave the shape out
        value.ndim != len(shape)
        or any(
            isinstance(wanted, int) and wanted != size
            for wanted, size in zip(shape, value.shape, strict=True)
        )
    ):
        raise InvalidArgumentError(f"{name} has shape {list(value.shape)}; expected {shape}", name)
