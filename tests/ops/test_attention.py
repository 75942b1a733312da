import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

from sennit import ops
from sennit.errors import InvalidArgumentError
from sennit.machine import available_isas
from sennit.ops import PagedKvCache, paged_attention, write_kv_cache
from sennit.ops.attention import partials

DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
# Each sequence's new tokens and all its tokens.
SMALL = [(70, 70), (1, 700), (0, 9), (3, 33)]
VLLM_BATCHES = {
    "decode": [(1, 213), (1, 1), (1, 312), (1, 7), (1, 7812)],
    "prefill": [(2345, 2345), (5, 5), (3, 16), (134, 5131)],
    "mixed": [(992, 2456), (1, 1234), (98, 1145), (1, 4162), (2345, 2345)],
}


@pytest.fixture(autouse=True)
def _two_threads():
    ops.set_threads(2)  # one thread never splits
    yield
    ops.set_threads(None)


def twin(queries, keys, values, scale=None, sliding_window=None, chunk_size=None, **options):
    """One sequence, whose queries are its last tokens, in float64."""
    group, out = queries.shape[1] // keys.shape[1], []
    queries, keys, values = (x.astype(np.float64).swapaxes(0, 1) for x in (queries, keys, values))
    keys, values = keys.repeat(group, 0), values.repeat(group, 0)
    per_head = {name: np.reshape(x, (-1, 1, 1)).astype(np.float64) for name, x in options.items()}
    past = keys.shape[1] - queries.shape[1]
    for first in range(0, queries.shape[1], 64):
        block = queries[:, first : first + 64]
        here = past + first + np.arange(block.shape[1])[:, None]
        there = np.arange(max(0, past + first - (sliding_window or keys.shape[1])), here.max() + 1)
        span = slice(there[0], there[-1] + 1)
        scores = (scale or keys.shape[2] ** -0.5) * block @ keys[:, span].mT
        if cap := options.get("softcap"):
            scores = cap * np.tanh(scores / cap)
        if "alibi_slopes" in options:
            scores -= per_head["alibi_slopes"] * np.abs(here - there)
        seen = (there <= here) & (here - there < (sliding_window or np.inf))
        if chunk_size:
            seen &= there // chunk_size == here // chunk_size
        weights = np.exp(scores) * seen
        total = weights.sum(-1, keepdims=True) + np.exp(per_head.get("sinks", -np.inf))
        out.append(weights @ values[:, span] / total)
    return np.concatenate(out, axis=1).swapaxes(0, 1)


class Case:
    """Random sequences on shuffled pages."""

    def __init__(self, batch=SMALL, heads=(4, 2), sizes=(24, 40), dtype="float32"):
        rng, (new, self.lengths) = np.random.default_rng(0), np.array(batch, np.int32).T
        self.starts, self.ends = (np.cumsum([0, *x]) for x in (new, self.lengths))
        self.query, self.key, self.value = (
            rng.standard_normal((tokens[-1], count, size), np.float32).astype(DTYPES[dtype])
            for tokens, count, size in [
                (self.starts, heads[0], sizes[0]),
                *((self.ends, heads[1], size) for size in sizes),
            ]
        )
        counts = -(-self.lengths // 32)
        self.table = np.full((len(batch), counts.max()), -1, np.int32)
        self.table[np.arange(counts.max()) < counts[:, None]] = rng.permutation(1024)[: counts.sum()]
        self.geometry = (1024, heads[1], *sizes, dtype)

    def cache(self):
        cache = PagedKvCache(*self.geometry)
        cache._pages[:] = 0xFF  # NaN in every dtype
        write_kv_cache(self.key, self.value, cache, self.ends, self.lengths, self.table)
        return cache

    def arguments(self):
        batch = {"query_start_loc": self.starts, "seq_lens": self.lengths, "block_table": self.table}
        return {"query": self.query, "cache": self.cache(), **batch}

    def check(self, monkeypatch, **options):
        parts = zip(
            np.split(self.query, self.starts[1:-1]),
            *(np.split(x, self.ends[1:-1]) for x in (self.key, self.value)),
            strict=True,
        )
        expected = np.concatenate([twin(*part, **options) for part in parts if len(part[0])])
        # vLLM allows 1.5e-2 and 1e-2 for every dtype.
        tolerance = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}[self.geometry[-1]]
        for isa in available_isas():
            monkeypatch.setenv("SENNIT_ISA", isa)
            arguments = self.arguments()
            out = paged_attention(**arguments, **options)
            assert out.dtype == self.query.dtype
            np.testing.assert_allclose(
                out.astype(np.float64), expected, tolerance, tolerance, equal_nan=False, err_msg=isa
            )
            assert paged_attention(**arguments, **options, split_kv=False).tobytes() == out.tobytes()


def feature_options(feature, heads):
    power = 2 ** int(np.log2(heads))
    exponents = [*(8 * np.arange(1, power + 1)), *(4 * np.arange(1, 2 * (heads - power), 2))]
    values = {
        "softcap": 50,
        "alibi_slopes": np.exp2(np.array(exponents, np.float32) / -power),
        "sinks": np.random.default_rng(1).uniform(0, 15, heads).astype(ml_dtypes.bfloat16),
    }
    return {name: value for name, value in values.items() if feature in (name, "all")}


def vllm_grid():
    """Its CPU attention tests, whose block sizes don't apply. All but a seeded sample are slow."""
    kinds = [(size, dtype, "plain") for size in (96, 128) for dtype in DTYPES]
    kinds += [(size, "bfloat16", "plain") for size in (80, 112)]
    kinds += [(96, "bfloat16", feature) for feature in ("softcap", "alibi_slopes", "sinks")]
    rng = random.Random(0)
    for batch, num_quick in {"decode": 8, "prefill": 1, "mixed": 1}.items():
        cases = list(itertools.product([(4, 4), (8, 2), (9, 3)], [None, 256], kinds))
        quick = rng.sample(cases, num_quick)
        for case in cases:
            values = (batch, *case[0], case[1], *case[2])
            yield pytest.param(*values, marks=() if case in quick else pytest.mark.slow)


@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "window", "size", "dtype", "feature"), list(vllm_grid())
)
def test_the_grid_of_vllm(monkeypatch, batch, heads, kv_heads, window, size, dtype, feature):
    case = Case(VLLM_BATCHES[batch], (heads, kv_heads), (size, size), dtype)
    case.check(monkeypatch, sliding_window=window, **feature_options(feature, heads))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 8, 40, 72, 80, 112, 192, 256, 512, 576])
def test_any_head_size(monkeypatch, size, dtype):
    Case(heads=(3, 1), sizes=(size, size), dtype=dtype).check(monkeypatch)


@pytest.mark.parametrize("sizes", [(576, 512), (192, 128), (5, 90)])
@pytest.mark.parametrize("window", [{"chunk_size": 300}, {"sliding_window": 50, "chunk_size": 64}])
def test_options_combine_and_values_have_their_own_size(monkeypatch, sizes, window):
    options = feature_options("all", 3) | window | {"softcap": 2.5, "scale": 0.11}
    Case(heads=(3, 1), sizes=sizes).check(monkeypatch, **options)


@pytest.mark.parametrize("split_kv", [True, False])
def test_a_long_sequence_is_split_unless_that_is_switched_off(split_kv):
    partials()[:64] = np.nan
    paged_attention(**Case([(1, 3000)]).arguments(), split_kv=split_kv)
    assert np.isnan(partials()[:64]).all() != split_kv


def test_tokens_written_one_by_one_give_the_bits_of_a_prefill(isa):
    case = Case([(70, 70)], dtype="bfloat16")
    whole, cache = paged_attention(**case.arguments()), PagedKvCache(*case.geometry)
    for token in range(70):
        new, batch = slice(token, token + 1), (np.array([0, 1]), np.array([token + 1]), case.table)
        write_kv_cache(case.key[new], case.value[new], cache, *batch)
        assert paged_attention(case.query[new], cache, *batch).tobytes() == whole[new].tobytes()


def test_pages_that_have_left_the_window_need_no_id():
    arguments = Case([(2, 200)]).arguments()
    expected = paged_attention(**arguments, sliding_window=39)
    arguments["block_table"][0, :5] = -1
    np.testing.assert_array_equal(paged_attention(**arguments, sliding_window=39), expected)
    with pytest.raises(ValueError, match="page -1"):
        paged_attention(**arguments, sliding_window=40)


def test_strided_torch_tensors_give_a_torch_tensor():
    case = Case([(50, 50)], sizes=(24, 24), dtype="bfloat16")
    fused = torch.tensor(np.hstack([case.query, case.key, case.value]).astype(np.float32)).bfloat16()
    query, key, value = fused.split([4, 2, 2], dim=1)
    cache = PagedKvCache(1024, 2, 24, dtype=torch.bfloat16)
    batch = [torch.tensor(x) for x in (case.starts, case.lengths, case.table)]
    write_kv_cache(key, value, cache, *batch)
    out = paged_attention(query, cache, *batch)
    assert out.dtype == torch.bfloat16
    np.testing.assert_array_equal(out.float(), paged_attention(**case.arguments()).astype(np.float32))


def test_threads_may_call_at_once():
    calls = [Case([(1, length)]).arguments() for length in (2000, 3000)] * 20
    with ThreadPoolExecutor(2) as executor:
        results = list(executor.map(lambda call: paged_attention(**call).tobytes(), calls))
    assert results == [paged_attention(**call).tobytes() for call in calls]


def test_an_empty_batch_gives_an_empty_result():
    assert paged_attention(**Case([(0, 5)]).arguments()).shape == (0, 4, 40)


BAD_BATCHES = [
    ({"block_table": np.array([[0, 1], [2, 1024]])}, "page 1024"),
    ({"block_table": np.array([[0, 1], [2, -1]])}, "page -1"),
    ({"block_table": np.array([[0, 1], [2, 2**32 + 3]])}, "32 bits"),
    ({"block_table": np.array([[0], [2]])}, "at most the 32"),
    ({"block_table": np.array([[0, 1]])}, "block_table has shape"),
    ({"block_table": np.zeros((2, 2), np.float32)}, "block_table holds float32"),
    ({"seq_lens": np.array([2, 40])}, "at least its 3 new"),
    ({"seq_lens": np.array([3, 2**40])}, "at most the 64"),
    ({"seq_lens": np.array([3])}, "query_start_loc has shape"),
    ({"seq_lens": [3, 40]}, "a NumPy array"),
    *(({"query_start_loc": np.array(x)}, "running totals") for x in ([0, 3, 6], [1, 3, 5], [0, 6, 5])),
    ({"cache": np.zeros(3)}, "a PagedKvCache"),
]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *BAD_BATCHES,
        ({"query": np.zeros((5, 4, 24))}, "holds float64"),
        ({"query": np.zeros((5, 4, 25), np.float32)}, "query has shape"),
        ({"query": np.zeros((5, 3, 24), np.float32)}, "3 heads"),
        ({"sinks": np.zeros(2, np.float32)}, "sinks has shape"),
        ({"alibi_slopes": np.zeros(4, np.int32)}, "alibi_slopes holds"),
        *(({name: -1}, name) for name in ("sliding_window", "chunk_size", "softcap", "split_kv")),
        *(({"softcap": cap}, "softcap") for cap in (1e-39, 3e38)),
        ({"scale": np.nan}, "scale"),
    ],
)
def test_bad_attention_input_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        paged_attention(**Case([(3, 3), (2, 40)]).arguments() | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *BAD_BATCHES,
        ({"key": np.zeros((5, 2, 24))}, "holds float64"),
        ({"value": np.zeros((4, 2, 40), np.float32)}, "value has shape"),
    ],
)
def test_a_bad_write_is_refused_and_changes_nothing(change, message):
    case = Case([(3, 3), (2, 40)])
    arguments = case.arguments() | {"key": -case.key[:5], "value": -case.value[:5]}
    del arguments["query"]
    before = arguments["cache"]._pages.copy()
    with pytest.raises(ValueError, match=message):
        write_kv_cache(**arguments | change)
    assert np.array_equal(arguments["cache"]._pages, before)


@pytest.mark.parametrize(
    "geometry", [(0, 1, 8), (1, 0, 8), (1, 1, 1025), (1, 1, 8, 0), (1, 1, 8, 8, "int32"), (2**29, 64, 512)]
)
def test_a_bad_cache_is_refused(geometry):
    with pytest.raises(InvalidArgumentError, match="expected"):
        PagedKvCache(*geometry)


@pytest.mark.skipif(len(available_isas()) < 2, reason="needs two instruction sets")
def test_a_cache_of_another_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("SENNIT_ISA", available_isas()[0])
    arguments = Case().arguments()
    monkeypatch.setenv("SENNIT_ISA", available_isas()[1])
    with pytest.raises(ValueError, match="make a new cache"):
        paged_attention(**arguments)
