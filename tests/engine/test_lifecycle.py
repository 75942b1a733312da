"""An LLM among threads, signals and forks, and when its weights change."""

import gc
import multiprocessing
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from sennit import LLM, GenerationError, SamplingParams
from sennit.engine.core import EngineCore
from tests.support import engine
from tests.support.checkpoints import checkpoint, copy_checkpoint, edit_weights, random_model, save
from tests.support.errors import refused
from tests.support.logprobs import bits, random_tokens

PROMPT = random_tokens(40)
SEEDED = SamplingParams(max_tokens=12, seed=0, ignore_eos=True, logprobs=3)
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


def result(llm, prompt=PROMPT):
    return bits(llm.generate([prompt], SEEDED)[0].outputs[0].logprobs)


def test_callers_on_several_threads_share_steps(open_llm):
    llm, prompts = open_llm(), [random_tokens(30, seed) for seed in range(4)]
    expected = [result(open_llm(), prompt) for prompt in prompts]

    def call_all_before_the_first_step(_):
        calls = [executor.submit(result, llm, prompt) for prompt in prompts]
        while llm.engine._thread._commands.qsize() < len(prompts) and not any(call.done() for call in calls):
            time.sleep(0.001)
        return calls

    with ThreadPoolExecutor(len(prompts)) as executor:
        calls = engine.on_engine(llm, call_all_before_the_first_step)
        assert [call.result() for call in calls] == expected
    assert llm.stats().num_steps == SEEDED.max_tokens


def test_ctrl_c_stops_within_a_step_and_leaves_the_engine_usable(open_llm, monkeypatch):
    llm, handled = open_llm(), threading.Event()
    expected, step = result(open_llm()), EngineCore.step

    def interrupted_step(core):
        step(core)
        if core.stats().num_steps == 3:
            # Repeated, since a signal that comes just before a thread blocks doesn't wake it.
            while not handled.wait(0.05):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def interrupt_once(*_):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        raise KeyboardInterrupt

    monkeypatch.setattr(EngineCore, "step", interrupted_step)
    previous = signal.signal(signal.SIGINT, interrupt_once)
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate([PROMPT, [1, 2]], ENDLESS)
    finally:
        handled.set()
        stats = llm.stats()
        signal.signal(signal.SIGINT, previous)
    assert (stats.num_steps, stats.num_running, stats.num_waiting) == (3, 0, 0)
    assert result(llm) == expected
    engine.on_engine(llm, engine.assert_nothing_is_held)


def test_closing_a_stream_aborts_its_request(open_llm):
    llm = open_llm()
    stream = llm.stream(PROMPT, SamplingParams(n=64, max_tokens=None, ignore_eos=True))
    next(stream)
    stream.close()
    engine.on_engine(llm, engine.assert_nothing_is_held)
    assert llm.stats().num_generated_tokens < 64 * (llm.max_model_len - len(PROMPT))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("is_busy", [False, True])
def test_a_forked_child_and_its_parent_both_go_on(open_llm, is_busy):
    llm = open_llm(threads=2)
    expected, stream = result(llm), llm.stream(PROMPT, ENDLESS)
    if is_busy:
        next(stream)

    def check():
        assert result(llm) == expected
        llm.close()

    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    stream.close()
    child.join(60)
    assert child.exitcode == 0
    check()


def test_an_idle_engine_uses_no_cpu(open_llm):
    result(open_llm(threads=3))
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.03


def test_closing_fails_what_is_unfinished_and_refuses_more(open_llm):
    llm = open_llm()
    stream = llm.stream(PROMPT, SamplingParams(n=64, max_tokens=None, ignore_eos=True))
    next(stream)
    llm.close()
    for call in (lambda: list(stream), lambda: result(llm), llm.stats):
        with pytest.raises(GenerationError, match="closed"):
            call()


def test_a_forgotten_llm_stops_its_thread():
    before = set(threading.enumerate())
    result(LLM(checkpoint(), threads=1))
    gc.collect()
    assert set(threading.enumerate()) <= before


def test_nan_logits_fail_only_their_own_request(open_llm, tmp_path):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][poisoned] = float("nan")
        return tensors

    poisoned, clean = 3, list(range(10, 40))
    edit_weights(copy_checkpoint(tmp_path), poison)
    llm = open_llm(tmp_path)
    prompts = ([*clean[:20], poisoned], clean)
    failing, passing = (engine.make_request(llm, prompt, SEEDED) for prompt in prompts)
    engine.on_engine(llm, lambda core: (core.add(failing), core.add(passing)))
    with pytest.raises(GenerationError, match="NaN"):
        failing.future.result()
    assert bits(passing.future.result().outputs[0].logprobs) == result(open_llm(), clean)
    engine.on_engine(llm, engine.assert_nothing_is_held)


@pytest.mark.parametrize("pooling", [None, "last", "mean"])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_hidden_states_that_are_not_finite_fail_their_request(open_llm, tmp_path, pooling, value):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][3, 0] = value
        return tensors

    edit_weights(copy_checkpoint(tmp_path), poison)
    llm = open_llm(tmp_path)
    with pytest.raises(GenerationError, match="hidden states that are NaN or infinite"):
        llm.hidden_states([[10, 3, 11]], layers=[0], pooling=pooling)
    assert len(llm.hidden_states([[10, 11]], layers=[0], pooling=pooling)) == 1
    engine.on_engine(llm, engine.assert_nothing_is_held)


def test_a_request_that_is_never_submitted_is_freed_without_a_collection(open_llm):
    llm = open_llm()
    gc.disable()
    try:
        reference = weakref.ref(engine.make_request(llm, PROMPT, SEEDED))
        assert reference() is None
    finally:
        gc.enable()


def test_stats_count_the_work(open_llm):
    llm = open_llm(cache_memory="1MiB")
    assert llm.stats().cache_bytes == 0
    result(llm), result(llm)
    stats = llm.stats()
    assert (stats.num_prompt_tokens, stats.num_cached_tokens, stats.num_generated_tokens) == (80, 39, 24)
    assert (stats.num_steps, stats.num_computed_tokens) == (24, 80 - 39 + 2 * 11)
    assert 0 < sum(stats.cache_group_bytes.values()) <= stats.cache_bytes <= stats.cache_budget_bytes == 2**20


def test_new_weights_drop_the_cache_and_equal_a_fresh_engine(family, open_llm, tmp_path):
    llm, model = open_llm(family), random_model(family, seed=1)
    old = result(llm)
    llm.load_weights(model.state_dict())
    assert old != result(llm) == result(open_llm(save(model, tmp_path)))
    assert llm.stats().num_cached_tokens == 0


def test_a_running_request_goes_on_as_if_on_a_fresh_engine(open_llm, tmp_path):
    llm, model = open_llm(), random_model(seed=1)
    request = engine.make_request(llm, PROMPT, SEEDED)

    def update_after_five_tokens(core):
        core.add(request)
        for _ in range(5):
            core.step()
        core.load_weights(model.state_dict())

    engine.on_engine(llm, update_after_five_tokens)
    [output] = request.future.result().outputs
    fresh = result(open_llm(save(model, tmp_path)), PROMPT + output.token_ids[:5])
    assert bits(output.logprobs[5:]) == fresh[:7]


def test_some_weights_can_be_replaced_alone(open_llm, tmp_path):
    name = "model.layers.1.self_attn.k_proj.weight"
    update = {name: random_model(seed=1).state_dict()[name]}
    edit_weights(copy_checkpoint(tmp_path), lambda tensors: tensors | update)
    llm = open_llm()
    llm.load_weights({name: update[name].numpy()})
    assert result(llm) == result(open_llm(tmp_path))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda norm: {"model.norm.weight": norm[1:]}, "shape"),
        (lambda norm: {"model.norm.weight": norm * float("inf")}, "NaN or infinity"),
        (lambda norm: {"model.norm.weight": norm.long()}, "int64"),
        (lambda norm: {"model.norm.weight": "ones"}, "str"),
        (lambda norm: {"model.extra.weight": norm}, "surplus"),
    ],
)
def test_a_bad_update_changes_nothing(llm, spoil, cause):
    expected, weights = result(llm), random_model(seed=1).state_dict()
    with refused(cause):
        llm.load_weights({**weights, **spoil(weights["model.norm.weight"])})
    assert result(llm) == expected


@pytest.mark.parametrize(
    ("options", "largest"), [({"dtype": "float16"}, 65504), ({"quantization": "int4"}, 7 * 65504)]
)
def test_an_update_that_the_weights_type_cannot_hold_changes_nothing(open_llm, options, largest):
    llm, weights = open_llm(**options), random_model(seed=1).state_dict()
    expected, name = result(llm), "model.layers.0.mlp.down_proj.weight"
    weights[name][3, 5] = -largest - 1
    with refused(f"{name}.* holds at most {largest}"):
        llm.load_weights(weights)
    assert result(llm) == expected
    weights[name][3, 5], weights["model.norm.weight"][0] = -largest, 1e9  # norms stay in fp32
    llm.load_weights(weights)
