"""Hidden states: their values, what they cost, and how they reach a connector."""

import dataclasses
import json
import threading

import numpy as np
import pytest

from sennit import HiddenStatesParams, SamplingParams
from sennit.engine import taps
from tests.support import engine
from tests.support.checkpoints import reference
from tests.support.errors import refused
from tests.support.families import COMMON, COMPARED_TOKENS, FAMILIES
from tests.support.logprobs import TOLERANCE, as_array, random_tokens

KINDS = ["llama", "gemma3", "qwen3_5", "kimi_linear", "granite_hybrid"]  # one of each kind of cache
GREEDY = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)
PATIENCE_SECONDS = 20


def tapped(params=GREEDY, **options):
    return dataclasses.replace(params, hidden_states=HiddenStatesParams(**options))


def run(llm, tokens, layers, max_tokens=0):
    """A prompt's rows, and how many of its tokens came from the cache."""
    [output] = llm.generate([tokens], tapped(SamplingParams(max_tokens=max_tokens), layers=layers))
    return output.outputs[0].hidden_states, output.num_cached_tokens


def reference_rows(model, tokens):
    """Every layer and then the normed output, as [tokens, layers, hidden]."""
    import torch

    base = model.base_model if model.base_model is not model else model.model
    names = ("norm", "ln_f", "final_layernorm", "embedding_norm", "norm_f")
    final_norm = next(getattr(base, name) for name in names if hasattr(base, name))
    last = []
    with (
        torch.no_grad(),
        final_norm.register_forward_hook(lambda _, given, normed: last.extend([*given, normed])),
    ):
        states = model(torch.tensor([tokens]), use_cache=False, output_hidden_states=True).hidden_states
    return torch.stack([*states[:-1], *last], dim=2)[0].numpy()


class Recorder:
    """A user's connector. It waits at `gate` before each write, and raises at the call named by `fail_at`."""

    def __init__(self, fail_at=None):
        self.calls, self.threads, self.parts = [], set(), []
        self.gate = threading.Event()
        self.gate.set()
        self._fail_at = fail_at

    def open(self, header):
        self.header = header
        self._record("open")
        return self

    def write(self, rows):
        assert self.gate.wait(2 * PATIENCE_SECONDS)
        self._record("write")
        self.parts.append(rows)

    def finish(self, token_ids):
        self._record("finish")
        return token_ids

    def abort(self):
        self._record("abort")

    def _record(self, call):
        self.calls.append(call)
        self.threads.add(threading.current_thread())
        if call == self._fail_at:
            raise KeyError(call)


def submit(llm, *jobs):
    requests = [engine.make_request(llm, *job) for job in jobs]
    llm.engine.submit(requests)
    return requests


def result(request):
    return request.future.result(PATIENCE_SECONDS).outputs[0]


def test_values_match_transformers(family, open_llm, record_property):
    llm, tokens = open_llm(family, dtype="float32", max_num_batched_tokens=61), random_tokens(COMPARED_TOKENS)
    [rows] = llm.hidden_states([tokens], [*range(llm.num_layers + 1), "norm"])
    expected = reference_rows(reference(family), tokens)
    assert (rows.shape, rows.dtype) == (expected.shape, np.float32)
    errors = np.abs(rows - expected).max(axis=(0, 2)) / expected.std(axis=(0, 2))
    record_property("error", float(errors.max()))
    assert errors.max() < TOLERANCE


def test_layer_0_is_the_embedding_and_the_head_reads_the_normed_output(open_llm):
    llm, tokens, weights = open_llm(), random_tokens(30), reference().state_dict()
    params = tapped(SamplingParams(max_tokens=0, prompt_logprobs=-1), layers=[0, -1, "norm"])
    [output] = llm.generate([tokens], params)
    first, last, normed = output.outputs[0].hidden_states.swapaxes(0, 1)
    np.testing.assert_array_equal(first, weights["model.embed_tokens.weight"][tokens])
    scale = weights["model.norm.weight"].numpy() / np.sqrt((last**2).mean(-1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(normed, last * scale, atol=1e-5)
    logits = normed[:-1] @ weights["lm_head.weight"].numpy().T
    logprobs = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    np.testing.assert_allclose(as_array(output.prompt_logprobs[1:]), logprobs, atol=1e-4)


def test_layers_come_in_the_order_asked_for(llm):
    tokens = random_tokens(20)
    [every] = llm.hidden_states([tokens], [0, 1, 2, "norm"])
    for layers, columns in [
        (["norm", -1, 0, 2], [3, 2, 0, 2]),
        (np.array([1, -3]), [1, 0]),
        (range(2), [0, 1]),
    ]:
        np.testing.assert_array_equal(llm.hidden_states([tokens], layers)[0], every[:, columns])
    np.testing.assert_array_equal(llm.hidden_states([tokens])[0], every[:, [2]])


def test_pooling_is_the_same_in_any_chunks(open_llm):
    whole, chunked, tokens = open_llm(), open_llm(max_num_batched_tokens=7), random_tokens(50)
    [rows] = whole.hidden_states([tokens], [1, "norm"])
    for llm in (whole, chunked):
        last, mean = (llm.hidden_states([tokens], [1, "norm"], pooling=kind)[0] for kind in ("last", "mean"))
        np.testing.assert_array_equal(last, rows[-1], strict=True)
        np.testing.assert_array_equal(mean, rows.mean(0, np.float64).astype(np.float32), strict=True)


@pytest.mark.parametrize("kind", KINDS)
def test_generated_tokens_have_the_rows_that_they_have_in_a_prompt(kind, open_llm):
    llm, prompt = open_llm(kind, enable_prefix_caching=False), random_tokens(21)
    params = SamplingParams(n=2, max_tokens=30, seed=0, ignore_eos=True)
    [with_reply] = llm.generate([prompt], tapped(params, layers=[1, -1], include_output_tokens=True))
    [without] = llm.generate([prompt], tapped(params, layers=[1, -1]))
    assert with_reply.outputs[0].token_ids != with_reply.outputs[1].token_ids
    for sample, other in zip(with_reply.outputs, without.outputs, strict=True):
        [expected] = llm.hidden_states([prompt + sample.token_ids[:-1]], [1, -1])
        np.testing.assert_array_equal(sample.hidden_states, expected)
        np.testing.assert_array_equal(other.hidden_states, expected[: len(prompt)])


@pytest.mark.parametrize("layers", [[0, -1], [1]], ids=["all layers run", "the top is skipped"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_hit_serves_stored_rows(kind, layers, open_llm):
    llm, tokens = open_llm(kind), random_tokens(100)
    (first, _), (second, num_cached) = (run(llm, tokens, layers) for _ in range(2))
    assert len(first) == 100 and num_cached == 99 and llm.stats().num_computed_tokens == 101
    np.testing.assert_array_equal(second, first)
    longer, num_cached = run(llm, tokens + random_tokens(30, seed=1), layers)
    assert num_cached == 100
    np.testing.assert_array_equal(longer, run(open_llm(kind), tokens + random_tokens(30, seed=1), layers)[0])


@pytest.mark.parametrize("kind", KINDS)
def test_a_hit_without_the_rows_recomputes_them(kind, open_llm):
    llm, tokens = open_llm(kind), random_tokens(100)
    expected, _ = run(open_llm(kind), tokens, [0, 1, -1])
    assert [llm.generate([tokens], GREEDY)[0].num_cached_tokens for _ in range(2)] == [0, 99]
    for layers, expected_hit in [([-1], 0), ([1, -1], 0), ([1], 99), ([0, -1], 0), ([0, 1, -1], 99)]:
        rows, num_cached = run(llm, tokens, layers, max_tokens=1)
        assert num_cached == expected_hit
        np.testing.assert_array_equal(rows, expected[:, layers])


def ops_run(llm, call):
    with llm.profile() as seconds:
        call()
    return {label for label, spent in seconds.items() if spent}


def test_nothing_above_the_top_tap_is_run(open_llm):
    llm, tokens = open_llm("qwen3_5"), random_tokens(40)  # its only attention is in the second block
    below, above = (ops_run(llm, lambda top=top: llm.hidden_states([tokens], [top])) for top in (1, -1))
    whole = ops_run(llm, lambda: run(llm, random_tokens(40, seed=1), [1], max_tokens=1))
    assert "attention" in above - below
    assert {f"linear {llm.hidden_size} x {llm.vocab_size}", "sample"} <= whole - above


@pytest.mark.parametrize("kind", KINDS)
def test_skipped_layers_leave_nothing_for_a_later_hit(kind, open_llm):
    llm, tokens = open_llm(kind), random_tokens(60)
    llm.hidden_states([tokens], [1])
    rows, num_cached = run(llm, tokens, [1, -1])
    assert num_cached == 0
    np.testing.assert_array_equal(rows, run(open_llm(kind), tokens, [1, -1])[0])


def test_a_request_without_taps_pays_nothing(open_llm):
    llm, threads = open_llm(), set(threading.enumerate())
    llm.generate([random_tokens(100)], GREEDY)
    pool = engine.on_engine(llm, lambda core: core.model.cache.pools[core.model.decoder.taps[0].track])
    assert not pool.num_live and not pool.idle_slabs and not pool.memory.units[0].any()
    assert set(threading.enumerate()) <= threads
    llm.hidden_states([random_tokens(100)])
    assert pool.memory.units[0].any()
    assert llm.stats().cache_group_bytes["hidden"] == 128 * llm.hidden_size * 4  # whole pages of one layer


@pytest.mark.parametrize(("kind", "budget"), [("qwen3_5", 500_000), ("kimi_linear", 250_000)])
def test_taps_share_a_tight_budget_and_change_no_other_page(kind, budget, open_llm, tmp_path):
    def unit_bytes(llm):
        return engine.on_engine(llm, lambda core: [pool.unit_bytes for pool in engine.required_pools(core)])

    def run_all(core):
        for request in requests:
            core.add(request)
        most = 0
        while core.has_work:
            core.step()
            stats = core.stats()
            assert sum(stats.cache_group_bytes.values()) <= stats.cache_bytes <= budget
            most = max(most, stats.cache_group_bytes["hidden"])
        return most

    layers = [0, 1, 2, 3, "norm"]
    tight, roomy = open_llm(kind, cache_memory=budget), open_llm(kind)
    # The same layers under a residual four times as wide, which only the taps' rows have.
    (tmp_path / "config.json").write_text(json.dumps(COMMON | FAMILIES[kind] | {"hidden_size": 288}))
    pages = unit_bytes(open_llm(tmp_path, load_format="dummy", dtype="float32"))
    params = tapped(dataclasses.replace(GREEDY, max_tokens=150), layers=layers, include_output_tokens=True)
    prompts = [random_tokens(length, seed=length) for length in (20, 30, 40, 300, 50)]
    requests = [engine.make_request(tight, prompt, params) for prompt in prompts]
    assert engine.on_engine(tight, run_all) > budget / 5
    assert unit_bytes(tight) == pages and tight.stats().num_preemptions > 0
    for request, output in zip(requests, roomy.generate(prompts, params), strict=True):
        np.testing.assert_array_equal(result(request).hidden_states, output.outputs[0].hidden_states)
    assert result(requests[3]).hidden_states.nbytes > budget
    engine.on_engine(tight, engine.assert_nothing_is_held)


def test_a_budget_without_room_for_rows_is_refused_with_the_size_needed(open_llm):
    llm = open_llm(cache_memory=200_000)
    tokens = random_tokens(llm.max_model_len)
    with pytest.raises(ValueError, match=r"need \d+; raise cache_memory") as refusal:
        llm.hidden_states([tokens], [1, 2])
    needed = int(str(refusal.value).partition(";")[0].split()[-1])
    assert len(open_llm(cache_memory=needed).hidden_states([tokens], [1, 2])[0]) == len(tokens)


def test_a_connector_gets_rows_as_they_finish_off_the_engines_thread(open_llm):
    llm, tokens, connector = open_llm(max_num_batched_tokens=20), random_tokens(50), Recorder()
    assert llm.hidden_states([tokens], [-1, "norm", 0], connector=connector) == [tokens]
    assert connector.calls == ["open", "write", "write", "write", "finish"]
    assert dataclasses.astuple(connector.header)[1:] == (0, (2, "norm", 0), 72, "float32", 50)
    [thread] = connector.threads
    assert thread not in (threading.current_thread(), llm.engine._thread._thread)
    np.testing.assert_array_equal(
        np.concatenate(connector.parts), llm.hidden_states([tokens], [-1, "norm", 0])[0]
    )


def test_a_slow_connector_holds_back_only_its_own_requests(open_llm, monkeypatch):
    llm, slow = open_llm(max_num_batched_tokens=32, max_num_seqs=4), Recorder()
    monkeypatch.setattr(taps, "MAX_BACKLOG_BYTES", 50 * llm.hidden_size * 4)
    slow.gate.clear()
    prompts, deltas = [random_tokens(200, seed) for seed in range(10)], []
    sent = engine.make_request(llm, [1, 2, 3], tapped(connector=slow))  # its rows are out before the backlog
    sent.on_delta = deltas.append
    llm.engine.submit([sent])
    held = submit(llm, *((prompt, tapped(connector=slow)) for prompt in prompts))
    try:
        # Behind more held requests than there are places: another prompt, a held one's, and one with arrays.
        others = submit(llm, ([7], GREEDY), (prompts[0], GREEDY), (prompts[1], tapped()))
        assert [len(result(request).token_ids) for request in others] == [20] * 3
        assert len(result(others[2]).hidden_states) == 200 and len(deltas) == 20
        stats = llm.stats()
        assert (stats.num_running, stats.num_waiting) == (1, 9) and not slow.parts
    finally:
        slow.gate.set()
    assert [result(request).hidden_states for request in (sent, *held)] == [[1, 2, 3], *prompts]


@pytest.mark.parametrize("call", ["open", "write", "finish"])
def test_a_connector_that_raises_fails_its_request_alone(call, open_llm):
    llm, broken, sound = open_llm(max_num_batched_tokens=20), Recorder(fail_at=call), Recorder()
    tokens = random_tokens(50)
    failed, *others = submit(
        llm, (tokens, tapped(connector=broken)), (tokens, tapped(connector=sound)), (tokens, GREEDY)
    )
    with pytest.raises(KeyError, match=call):
        result(failed)
    assert broken.calls[broken.calls.index(call) :] == ([call] if call == "open" else [call, "abort"])
    assert result(others[0]).hidden_states == tokens
    assert result(others[0]).token_ids == result(others[1]).token_ids
    engine.on_engine(llm, engine.assert_nothing_is_held)


def test_an_aborted_request_aborts_its_writer(open_llm):
    llm, connector = open_llm(), Recorder(fail_at="abort")
    params = tapped(dataclasses.replace(GREEDY, max_tokens=None), connector=connector)
    request = engine.make_request(llm, [1, 2, 3], params)
    engine.on_engine(llm, lambda core: (core.add(request), core.step(), core.abort(request)))
    llm.hidden_states([[1]], connector=Recorder())  # its calls follow the others
    assert connector.calls == ["open", "write", "abort"] and request.future.cancelled()


@pytest.mark.parametrize("layer", [3, -4, 1.0, True, None, "last", "1", [1]])
def test_a_bad_layer_is_refused_with_the_valid_range(llm, layer):
    with refused("out of range; expected 0 to 2, -1 to -3 from the end, or 'norm'"):
        llm.hidden_states([[1]], [0, layer])


@pytest.mark.parametrize(
    "options",
    [
        *({"layers": layers} for layers in ([], 1, "norm", None, {1}, range(10**9))),
        {"pooling": "max"},
        {"pooling": "mean", "connector": Recorder()},
        {"connector": "folder"},
    ],
)
def test_bad_options_are_refused_by_name(llm, options):
    with refused(f"^{next(iter(options))} is "):
        llm.hidden_states([[1]], **options)
