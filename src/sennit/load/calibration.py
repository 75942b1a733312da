"""Finds which inputs of each matrix are large, so that quantization can spend its accuracy on them.

A few channels carry most of a trained model's activations, and they are the same for any text. So a short
run on arbitrary tokens finds them, with no data and no tokenizer.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sennit.cache.manager import CacheManager, sufficient_budget
from sennit.cache.reservations import Extent
from sennit.cache.specs import CacheLayout
from sennit.cache.static import StaticCache
from sennit.load.blueprint import Model
from sennit.program import ops
from sennit.program.buffers import Buffer, Storage
from sennit.program.formats import Array, DType, Matrix
from sennit.program.program import Program
from sennit.program.protocols import Backend
from sennit.program.recorder import Recorder
from sennit.program.step import StepInput

_NUM_TOKENS = 128
_STRIDE = 2_654_435_761  # a prime, so that the tokens scatter over any vocabulary
# An input that this run left quiet still counts for this share of the mean.
_FLOOR = 0.02


def summing_squares(program: Program) -> Program:
    """The program, with an output for each matrix whose groups all read the same: the sums of its squared inputs."""
    squares: dict[Matrix, Buffer] = {}

    def instrument(part: tuple[ops.Op, ...]) -> Iterator[ops.Op]:
        routed: dict[Buffer, Buffer] = {}  # the experts' inputs, before they were sorted
        for op in part:
            if isinstance(op, ops.Route):
                routed[op.sorted] = op.x
            if isinstance(op, ops.Linear) and not op.x_step:
                x = op.x if op.offsets is None else routed.pop(op.x, None)
                if x is not None:
                    sums = Buffer(Storage("squares", 1, x.width, DType.float32), 0, x.width)
                    yield ops.AddSquares(x, squares.setdefault(op.matrix, sums))
            yield op

    body, head = tuple(instrument(program.body)), tuple(instrument(program.head))
    return replace(program, body=body, head=head, outputs=dict(squares.items()))


def measure_importance(decoder: Model, layout: CacheLayout, backend: Backend) -> dict[Matrix, Array]:
    """It has a cache and a program of its own, so that the engine's limits don't change the result."""
    count = min(_NUM_TOKENS, decoder.max_positions)
    tokens = [(index + 1) * _STRIDE % decoder.vocab_size for index in range(count)]
    recorder = Recorder(backend, count)
    decoder.forward(recorder)
    program = summing_squares(recorder.program())
    manager = CacheManager(layout, sufficient_budget(layout, count, count), backend)
    executor = backend.compile(program, manager.memories)

    cache, step = StaticCache(manager), StepInput.empty()
    [room] = cache.reserve(Extent(count, count, count), num_rows=1)
    step.add_arrival(0, cache.tables(room, range(count)))
    step.add_sequence(0, tokens, 0)
    for row, token in enumerate(tokens if program.head else ()):
        step.add_output(row, token)
    executor.run(step)

    importance = {}
    for matrix in program.outputs:
        assert isinstance(matrix, Matrix)
        [squares] = executor.read(matrix, 1)
        if 0 < (mean := squares.mean(dtype=np.float64)) < np.inf:
            importance[matrix] = (squares / mean + _FLOOR).astype(np.float32)
    return importance
