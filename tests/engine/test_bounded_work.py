"""An accepted request finishes, its cost is bounded before it is paid, and closing gives the memory back."""

import gc
import random
import weakref

import pytest

from sennit import LLM, HiddenStatesParams, InvalidArgumentError, SamplingParams
from sennit.cache import pool
from sennit.chat import Conversation, Turn
from sennit.engine.stops import StopFinder, Stops
from sennit.engine.tokenizing import BoundedTokenizer
from sennit.system import available_memory, huge_page_bytes
from sennit.text import windows
from tests.support import engine, worst
from tests.support.checkpoints import checkpoint, copy_checkpoint, edit_json
from tests.support.errors import refused
from tests.support.families import VOCAB_SIZE
from tests.support.tokenizer import EOS, TURN


def test_hidden_states_of_a_cached_prompt_finish_under_any_budget_that_admits_them(open_llm):
    num_restarts = [count_restarts(open_llm, name) for name in ("llama", "qwen3_5")]
    assert any(num_restarts)


def count_restarts(open_llm, name):
    """Checks the rows under several tight budgets, and returns how often it took an empty cache."""
    prompt, roomy = random.Random(0).choices(range(VOCAB_SIZE), k=200), open_llm(name)
    params = SamplingParams(max_tokens=0, hidden_states=HiddenStatesParams(layers=[0, 1, -1]))
    expected = roomy.generate([prompt], params)[0].outputs[0].hidden_states
    least = engine.budget_for(roomy, 201) + 6 * 32 * 4 * roomy.hidden_size + (16 << 10)

    def run(core):
        core.add(request)
        [sequence] = request.sequences
        for _ in range(400):
            if core.has_work:
                core.step()
        assert not core.has_work
        return sequence.needs_empty_cache

    num_restarts = 0
    for share in (1, 1.04, 1.08, 1.12):
        llm = open_llm(name, cache_memory=int(share * least), max_num_batched_tokens=7)
        llm.generate([prompt], SamplingParams(max_tokens=1))
        request = engine.make_request(llm, prompt, params)
        num_restarts += engine.on_engine(llm, run)
        assert request.future.result().outputs[0].hidden_states.tobytes() == expected.tobytes()
        engine.on_engine(llm, engine.assert_nothing_is_held)
    return num_restarts


def find(stops, pieces, **options):
    finder, text = StopFinder(Stops(stops, {"<s>": 1}), **options), ""
    for piece in pieces:
        if finder.found is None:
            text += finder.push(int(piece == "<s>"), piece.replace("<s>", ""), may_stop=True)
    return text + finder.flush(), finder.found


def test_stops_are_found_as_a_search_of_the_whole_text_finds_them():
    rng = random.Random(0)

    def word(most):
        return "".join(rng.choices("ab\0é", k=rng.randint(1, most)))

    for _ in range(1000):
        stops, pieces = [word(5) for _ in range(3)], [word(3) for _ in range(8)]
        expected = ("".join(pieces), None)
        for count in range(len(pieces), 0, -1):
            text = "".join(pieces[:count])
            if found := [(text.index(stop), len(stop), stop) for stop in stops if stop in text]:
                expected = (text[: min(found)[0]], min(found)[2])
        assert find(stops, pieces, include_stop=False) == expected


def test_the_worst_stops_cost_a_few_lookups_a_token(monkeypatch):
    lookups, look_up = [], Stops.could_grow_into_one
    monkeypatch.setattr(Stops, "could_grow_into_one", lambda *given: lookups.append(1) or look_up(*given))
    assert find(worst.STOPS, "a" * 5000 + "c", include_stop=False) == ("a" * 5000 + "c", None)
    assert len(lookups) <= 2 * 5001


def test_a_stop_may_hold_a_special_token_that_the_text_skips():
    assert find(["x<s>y"], ["a", "x", "<s>", "yz"], include_stop=False) == ("a", "x<s>y")
    assert find(["x<s>y"], ["a", "x", "<s>", "yz"], include_stop=True) == ("ax<s>y", "x<s>y")
    assert find(["x<s>y"], ["a", "x", "<s>", "z", "x", "<s>"], include_stop=False) == ("axzx", None)
    assert find(["<s>"], ["a<", "s", ">"], include_stop=False) == ("a", "<s>")


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(("stop", "token", "count"), [("<|turn|>", TURN, 1), ("</s></s>", EOS, 2)])
def test_a_special_token_stops_the_reply(llm, skip, stop, token, count):
    params = SamplingParams(stop=stop, logit_bias={token: 100}, ignore_eos=True, skip_special_tokens=skip)
    [output] = llm.generate("Go", params)[0].outputs
    assert (output.text, output.token_ids, output.stop_reason) == ("", [token] * count, stop)


def test_a_stop_that_no_text_can_hold_is_refused():
    with refused("surrogate"):
        SamplingParams(stop="\ud800")


def test_the_models_own_stop_strings_apply_by_default(open_llm, tmp_path):
    (copy_checkpoint(tmp_path) / "generation_config.json").write_text('{"stop_strings": ["aa"]}')
    llm = open_llm(tmp_path)
    params = llm.default_sampling_params(logit_bias={ord("a"): 100}, max_tokens=9)
    assert llm.generate("Go", params)[0].outputs[0].stop_reason == "aa"


@pytest.mark.parametrize("place", ["prompt", "user", "assistant", "many", "tools", "variables"])
def test_text_that_cannot_fit_is_refused_before_most_of_it_is_tokenized(
    open_llm, tmp_path, monkeypatch, place
):
    edit_json(copy_checkpoint(tmp_path) / "config.json", max_position_embeddings=4096)
    llm, text, lengths, window = open_llm(tmp_path), "a," * 400_000, [], windows._Window
    monkeypatch.setattr(
        windows, "_Window", lambda *given, **named: lengths.append(len(given[1])) or window(*given, **named)
    )
    hello = [{"role": "user", "content": "Hello"}]
    with refused("the prompt has at least .* tokens; the context"):
        {
            "prompt": lambda: llm.generate(text),
            "user": lambda: llm.chat([{"role": "user", "content": text}]),
            "assistant": lambda: llm.chat([{"role": "assistant", "content": text}, *hello]),
            "many": lambda: llm.chat([{"role": "user", "content": text[:1000]}] * 700),
            "tools": lambda: llm.chat(hello, tools=[{"name": "f", "description": text}]),
            "variables": lambda: llm.chat(hello, chat_template_kwargs={"reply_start": text}),
        }[place]()
    assert 0 < sum(lengths) <= 1 << 14


def test_special_strings_that_cannot_fit_are_refused_before_they_are_masked(llm):
    most = llm.engine.max_model_len
    with refused(f"at least {most + 1} tokens"):
        llm.chat([{"role": "user", "content": "<s>" * 50}] * most)


def test_special_strings_of_a_trusted_message_are_counted_before_they_are_renamed(llm):
    most = llm.engine.max_model_len
    with refused(f"at least {most + 1} tokens"):
        llm.chat([{"role": "system", "content": "<s>" * 50 * most}, {"role": "user", "content": "<s>"}])


def test_a_long_context_does_not_admit_any_amount_of_text_to_the_template(llm):
    bounded = BoundedTokenizer(llm.engine.intake.tokenizer, 1 << 17, InvalidArgumentError)
    bounded.require_small("a" * (1 << 21))
    with refused("over 2097152"):
        bounded.encode_chat([{"role": "user", "content": "a" * (1 << 21)}])


def test_long_text_that_the_template_drops_does_not_count(llm):
    message = {"role": "user", "content": "Hello"}
    prompts = [
        Turn(llm.engine.intake, Conversation(messages=[message | extra])).prompt
        for extra in ({}, {"thinking": "a," * 20_000})
    ]
    assert prompts[0].token_ids == prompts[1].token_ids


def test_closing_frees_the_cache_without_a_collection():
    gc.disable()
    try:
        llm = LLM(checkpoint("qwen3_5"), threads=1)
        llm.generate("Hello")
        budget, memory = engine.on_engine(
            llm, lambda core: (core.model.cache.budget, weakref.ref(core.model.cache.pools[0].memory))
        )
        assert budget.committed_bytes
        llm.close()
        assert memory() is None
    finally:
        gc.enable()


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


@pytest.mark.parametrize(
    ("controller", "files", "gibibytes"),
    [
        ("", {"memory.max": 16 << 30, "memory.high": "max"}, 3),
        ("", {"memory.max": 16 << 30, "memory.high": 14 << 30}, 1),
        ("", {"memory.max": "max", "memory.high": 15 << 30}, 2),
        ("memory", {"memory.limit_in_bytes": 16 << 30}, 3),
    ],
)
def test_shared_memory_is_in_use_and_the_lower_limit_binds(tmp_path, controller, files, gibibytes):
    names = ("total_rss", "total_shmem") if controller else ("anon", "shmem")
    files = files | {"memory.stat": f"{names[0]} {1 << 30}\nfile {13 << 30}\n{names[1]} {12 << 30}\n"}
    write_files(tmp_path / "sys/fs/cgroup" / controller / "job", files)
    write_files(
        tmp_path / "proc", {"meminfo": f"MemAvailable: {1 << 26} kB", "self/cgroup": f"0:{controller}:/job"}
    )
    assert available_memory(tmp_path) == gibibytes << 30


@pytest.mark.parametrize(("huge_bytes", "slab_bytes"), [(2 << 20, 2 << 20), (512 << 20, 1 << 20)])
def test_slabs_are_huge_pages_only_where_those_are_their_size(tmp_path, monkeypatch, huge_bytes, slab_bytes):
    write_files(tmp_path, {"sys/kernel/mm/transparent_hugepage/hpage_pmd_size": f"{huge_bytes}\n"})
    monkeypatch.setattr(pool, "huge_page_bytes", lambda: huge_page_bytes(tmp_path))
    assert pool.Budget(8 << 30).slab_bytes == slab_bytes
