"""Finds which inputs of each matrix are large, so that quantisation can spend its accuracy on them.

A few channels carry most of a trained model's activations, and they are the same for any text. So a short
run on arbitrary tokens finds them, with no data and no tokenizer.
"""

import numpy as np

from sennit import _native
from sennit._native import Kernels, Matrix, ThreadPool
from sennit.cache.manager import CacheManager, sufficient_budget
from sennit.cache.specs import CacheLayout
from sennit.engine.blueprint import Model
from sennit.plan.formats import Array
from sennit.plan.recorder import Recorder

_NUM_TOKENS = 128
_STRIDE = 2_654_435_761  # a prime, so that the tokens scatter over any vocabulary
# An input that this run left quiet still counts for this share of the mean.
_FLOOR = 0.02


def measure_importance(
    decoder: Model, layout: CacheLayout, kernels: Kernels, pool: ThreadPool
) -> dict[Matrix, Array]:
    """It has a cache and a plan of its own, so that the engine's limits don't change the result."""
    count = min(_NUM_TOKENS, decoder.max_positions)
    tokens = [(index + 1) * _STRIDE % decoder.vocab_size for index in range(count)]
    cache = CacheManager(layout, sufficient_budget(layout, count, count))
    recorder = Recorder(kernels, count, [each.view() for each in cache.pools], cache.tap_pool.view())
    recorder.input_squares = {}
    decoder.forward(recorder)

    lease = cache.open(tokens, None, 0)
    cache.reserve(lease, count, count)
    batch = _native.Batch()
    batch.add_sequence(tokens, 0, [holding.table for holding in lease.holdings])
    batch.score(0, tokens, np.empty((count, 1), np.float32), np.empty((count, 2), np.int32))
    recorder.plan.run(pool, batch)
    return {
        matrix: (squares / mean + _FLOOR).astype(np.float32)
        for matrix, squares in recorder.input_squares.items()
        if 0 < (mean := squares.mean(dtype=np.float64)) < np.inf
    }
