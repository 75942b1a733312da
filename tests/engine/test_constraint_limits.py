"""No constraint ends the process or costs without bound, and one that is accepted can be met."""

import itertools
import json
import random
import resource
import subprocess
import threading
from functools import partial

import jsonschema
import llguidance
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from sennit import GenerationError, SamplingParams, StructuredOutputsParams
from sennit.engine import constraint, grammars
from sennit.engine.allowance import AbandonedError, Allowance, allowance
from sennit.engine.automaton import Growth
from sennit.engine.forcing import may_force_much
from sennit.engine.grammars import Grammars
from sennit.text import Tokenizer
from tests.support import worst
from tests.support.errors import refused
from tests.support.families import VOCAB_SIZE
from tests.support.tokenizer import EOS


def constrained(max_tokens=60, n=1, **fields):
    structured = StructuredOutputsParams(**fields)
    return SamplingParams(structured_outputs=structured, max_tokens=max_tokens, n=n, seed=0)


def allowed_tokens(row):
    return [token for token in range(32 * len(row)) if row[token // 32] >> token % 32 & 1]


@pytest.fixture
def trials(monkeypatch):
    """The processes that have been started."""
    started, start = [], subprocess.Popen

    def counted(*arguments, **options):
        started.append(start(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", counted)
    return started


@pytest.mark.parametrize("name", worst.DEEP_CONSTRAINTS)
def test_a_deep_constraint_is_refused_as_a_limit_and_the_process_lives(llm, capfd, name):
    with refused("limit|maximum number"):
        llm.generate("Go", constrained(**worst.DEEP_CONSTRAINTS[name]))
    assert not capfd.readouterr().err
    assert llm.generate("Go", constrained(choice=["ok"]))[0].outputs[0].text == "ok"


def test_a_schema_of_an_everyday_depth_is_accepted(llm):
    assert llm.generate("Go", constrained(1, json=worst.chain_of_references(64)))[0].outputs[0].text == "{"


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({"MAX_COMPILE_SECONDS": 0.02}, "0.02 s"),
        ({"MAX_COMPILE_SECONDS": 60, "MAX_COMPILE_BYTES": 1 << 20}, "1 MiB"),
    ],
)
def test_compiling_stops_at_its_limits_and_the_refusal_is_kept(open_llm, monkeypatch, trials, limits, cause):
    for name, value in limits.items():
        monkeypatch.setattr(grammars, name, value)
    compiler, tokenizer = Grammars(VOCAB_SIZE, frozenset([EOS])), open_llm().get_tokenizer()
    del trials[:]
    for _ in range(2):
        with refused(f"passes the limit of {cause}"):
            compiler.compile(StructuredOutputsParams(json=worst.optional_properties(2500)), tokenizer)
    assert len(trials) == 1


def test_equal_constraints_are_compiled_once_by_any_number_of_callers(llm, trials):
    def call():
        results.extend(llm.generate([[1], [2], [3]], constrained(choice=["once", "only"])))

    results, threads = [], [threading.Thread(target=call) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(trials) == 1
    assert len(results) == 12 and {result.outputs[0].text for result in results} <= {"once", "only"}


def test_compiling_ends_when_it_is_abandoned(llm, monkeypatch, trials):
    class LeftOnceStarted(threading.Event):
        def is_set(self):
            return bool(trials)

    monkeypatch.setattr(grammars, "MAX_COMPILE_SECONDS", 60)
    token = allowance.set(Allowance(abandoned=LeftOnceStarted()))
    try:
        with pytest.raises(AbandonedError):
            llm.generate("Go", constrained(json=worst.optional_properties(4000)))
    finally:
        allowance.reset(token)
    assert [process.returncode for process in trials] == [-9]


def test_thousands_of_choices_can_be_met(llm):
    choices = [f"item {index * 7919}" for index in range(5000)]
    assert all(x.text in choices for x in llm.generate("Go", constrained(n=4, choice=choices))[0].outputs)


EVER_NEW_STATES = "[ab]*a[ab]{200}"


def start_of(llm, regex):
    return llm.engine.intake.grammars.compile(StructuredOutputsParams(regex=regex), llm.get_tokenizer())


def walk(reply, seed, length):
    rng = random.Random(seed)
    for _ in range(length):
        assert {97, 98} <= set(allowed_tokens(reply.allowed()[0])), reply.passed_limit
        reply.accept(rng.choice([97, 98]))


def test_replies_dont_fail_for_the_states_that_others_left_in_a_grammar(open_llm, monkeypatch):
    monkeypatch.setattr(
        llguidance, "LLParserLimits", partial(llguidance.LLParserLimits, max_lexer_states=1500)
    )
    start = start_of(open_llm(), EVER_NEW_STATES)
    for seed in range(8):
        walk(start.copy(), seed, 500)
    assert start.automaton.generation > 2


def test_a_long_reply_survives_the_end_of_its_lexer(open_llm, monkeypatch):
    monkeypatch.setattr(
        llguidance, "LLParserLimits", partial(llguidance.LLParserLimits, max_lexer_states=9000)
    )
    monkeypatch.setattr(Growth, "resident_bytes", lambda self: 0)
    start = start_of(open_llm(), EVER_NEW_STATES)
    walk(start.copy(), 0, 1500)
    walk(start.copy(), 1, 3500)
    assert start.automaton.generation == 1


def test_the_grammar_that_grew_most_is_dropped_and_its_reply_goes_on(open_llm, monkeypatch):
    readings = itertools.count(step=1 << 16)
    monkeypatch.setattr(Growth, "resident_bytes", lambda self: next(readings))
    llm = open_llm()
    small, large = start_of(llm, "[ab]*"), start_of(llm, EVER_NEW_STATES)
    walk(small.copy(), 0, 5)
    walk(large.copy(), 0, 300)
    assert (large.automaton.generation, large.automaton.is_built) == (1, False)
    assert start_of(llm, "[ab]*") is small and start_of(llm, EVER_NEW_STATES) is not large


@pytest.fixture
def totals(monkeypatch):
    """What all lexers hold after each mask, in MiB, when one seems to take a quarter of that."""
    readings, add, seen = itertools.count(step=1 << 18), Growth.add, []

    def watch(growth, *arguments):
        add(growth, *arguments)
        seen.append(sum(lexer.num_bytes for lexer in growth._lexers) >> 20)

    monkeypatch.setattr(Growth, "resident_bytes", lambda self: next(readings))
    monkeypatch.setattr(Growth, "add", watch)
    return seen


@pytest.mark.parametrize(("num_grammars", "n"), [(1, 1), (1, 4), (3, 1)])
def test_replies_move_to_a_new_lexer_and_stay_the_same(open_llm, request, monkeypatch, num_grammars, n):
    params = [constrained(240, n, regex=f"[ab]{{240}}{index}") for index in range(num_grammars)]
    expected = [output.outputs for output in open_llm().generate(["Go"] * num_grammars, params)]
    totals, llm = request.getfixturevalue("totals"), open_llm(cache_memory="64MiB", speculation=False)
    monkeypatch.setattr(Growth, "may_replay", True)
    assert [output.outputs for output in llm.generate(["Go"] * num_grammars, params)] == expected
    assert llm.stats().num_steps < 250 and max(totals) < 20


def test_where_replays_dont_help_large_grammars_take_turns_and_others_go_on(open_llm, request, monkeypatch):
    params = [constrained(60, regex=f"[ab]{{60}}{index}") for index in range(8)]
    expected = [output.outputs for output in open_llm().generate(["Go"] * 8, params)]
    totals, llm = request.getfixturevalue("totals"), open_llm(cache_memory="64MiB", speculation=False)
    monkeypatch.setattr(Growth, "may_replay", False)
    assert [output.outputs for output in llm.generate(["Go"] * 8, params)] == expected
    assert llm.stats().num_steps > 3 * 60 and max(totals) < 4 + 32 + 15 + 2 < 8 * 15
    large, small = start_of(llm, "[ab]*").copy(), start_of(llm, "[ab]*").copy()
    walk(large, 0, 200)
    assert large.needs_turn and not small.needs_turn


def test_a_replay_goes_in_slices_and_one_that_fails_costs_the_reply_nothing(open_llm, monkeypatch):
    monkeypatch.setattr(Growth, "may_replay", True)
    monkeypatch.setattr(constraint, "_SLICE_SECONDS", 0)
    llm = open_llm()
    for fails in (False, True):
        reply = start_of(llm, f"[ab]*{fails}").copy()
        for token in llm.get_tokenizer().encode("a", add_special_tokens=False) * 40:
            reply.accept(token)
        first, mask = reply.lexer, reply.allowed()
        if fails:
            monkeypatch.setattr(reply.automaton, "_build", start_of(llm, "b*").automaton._build)
        first.is_spent, moved = True, []
        for _ in range(4):
            assert (reply.allowed() == mask).all()
            moved.append(reply.lexer is not first)
        assert moved == [False, False, not fails, not fails]


def test_a_mask_needs_no_free_descriptor(llm):
    reply, limits = start_of(llm, "[ab]*").copy(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        walk(reply, 0, 3)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_limit_in_mid_reply_is_reported_as_one(llm, monkeypatch):
    monkeypatch.setattr(grammars, "MAX_COMPILE_SECONDS", 60)
    monkeypatch.setattr(grammars, "MAX_COMPILE_BYTES", 1 << 30)
    branches = "|".join(f"T{index % 160} T{index // 160}" for index in range(21_000))
    terminals = "".join(f'\nT{index}: "d{index}"' for index in range(160))
    grammar = f"start: /a{{12}}/ wide\nwide: {branches}{terminals}"
    with pytest.raises(GenerationError, match="its constraint passed a limit"):
        llm.generate("Go", constrained(grammar=grammar))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "propertyNames": {"type": "string"}, "maxProperties": 0},
        {"type": "string", "format": "path", "maxLength": 3, "deprecated": True},
        {"type": "string", "format": "uuid4"},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "integer", "minimum": 0, "maximum": 2**64 - 1},
        {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
        {"type": "array", "uniqueItems": False, "maxItems": 0, "unevaluatedItems": True},
        {"type": "null", "if": {"const": 1}, "dependentRequired": {}, "not": False},
        {"type": ["boolean", "null"], "uniqueItems": True, "propertyNames": {"maxLength": 2}},
        {"type": "boolean", "not": {"type": "null"}},
        {"type": "array", "maxItems": 0, "contains": {"const": 1}, "minContains": 0},
        {"const": {"format": "path", "description": "kept"}},
        {
            "properties": {"format": {"const": 1}},
            "required": ["format"],
            "type": "object",
            "maxProperties": 1,
        },
    ],
)
def test_keywords_that_rule_nothing_out_are_accepted(llm, schema):
    params = constrained(200, json=schema)
    params.logit_bias = {EOS: 20, **dict.fromkeys(b" \t\r\n", -20)}
    jsonschema.validate(json.loads(llm.generate("Go", params)[0].outputs[0].text), schema)


@pytest.mark.parametrize(
    "keyword",
    [
        {"propertyNames": {"maxLength": 2}},
        {"not": {}},
        {"if": {}, "then": False},
        {"uniqueItems": True, "type": ["array", "null"]},
        {"not": {"type": "integer"}, "type": "number"},
        {"not": {"type": "null"}},
        {"contains": {"const": 1}},
    ],
)
def test_keywords_that_do_rule_something_out_are_still_refused(llm, keyword):
    with refused(rf'^structured_outputs can.t be enforced: failed .*"{next(iter(keyword))}".{{1,10}}$'):
        llm.generate("Go", constrained(json=keyword))


def odd_tokenizer(kind):
    if kind == "metaspace":
        letters = ["▁", *"<>/abeéhiknpt\u0301A", "\n", "ab", "▁ab"]
        backend = tokenizers.Tokenizer(
            models.BPE({x: i for i, x in enumerate(letters)}, [("a", "b"), ("▁", "ab")])
        )
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    else:
        letters = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
        backend = tokenizers.Tokenizer(models.BPE({x: i for i, x in enumerate(letters)}, [("a", "b")]))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind == "space")
        backend.decoder = decoders.ByteLevel()
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    backend.add_tokens(["<think>", "épée"])
    backend.add_special_tokens(["<p>"])
    return Tokenizer(backend, {}, {})


@pytest.mark.parametrize("kind", ["bytes", "space", "metaspace"])
def test_forced_text_is_spelled_exactly_whatever_the_tokenizer(kind):
    tokenizer = odd_tokenizer(kind)
    compiler = Grammars(tokenizer.backend.get_vocab_size(), frozenset([tokenizer.backend.token_to_id("<p>")]))
    for text in ("<think>b", "a<p>b", "e\u0301 A", "épée a", "abab"):
        constraint, tokens = compiler.compile(StructuredOutputsParams(choice=[text]), tokenizer).copy(), []
        while not constraint.is_complete:
            tokens.append(allowed_tokens(constraint.allowed()[0])[0])
            constraint.accept(tokens[-1])
        assert b"".join(map(tokenizer.token_bytes, tokens)) == text.encode()
    assert len(tokens) == 2  # as the tokenizer would spell it, not letter by letter


@pytest.mark.parametrize(
    ("text", "is_much"),
    [
        (r"\d{4}-\d{2}", False),
        (json.dumps({"type": "string", "minLength": 9000}), False),
        (json.dumps({"pattern": "^a*$", "minLength": 9000}), True),
        (json.dumps({"const": '"' * 3000}), True),
        ("(a{100}){ 100}", True),
    ],
)
def test_long_forced_text_is_recognized(text, is_much):
    assert may_force_much(text) == is_much


class Watched:
    """A matcher that counts its copies."""

    def __init__(self, matcher, copies):
        self._matcher, self._copies = matcher, copies

    def __getattr__(self, name):
        return getattr(self._matcher, name)

    def deep_copy(self):
        self._copies.append(self)
        return Watched(self._matcher.deep_copy(), self._copies)


@pytest.mark.parametrize(
    ("constraint", "num_copies"),
    [
        ({"json": {"type": "array", "minItems": 30, "items": {"enum": [[1], {"ab": []}, "abc", "abd"]}}}, 1),
        ({"grammar": 'start: (<[258]> | "(" x ")" | "[" x "]" | <[65]>)~40\nx: /[ab]{1,2}/'}, 1),
        ({"grammar": 'start: x "!"\nx[max_tokens=30]: /[ab]*/'}, 2),  # which can't roll back
    ],
)
def test_drafts_get_the_masks_of_plain_steps_without_copying_the_parser(
    llm, monkeypatch, constraint, num_copies
):
    start = llm.engine.intake.grammars.compile(StructuredOutputsParams(**constraint), llm.get_tokenizer())
    rng, plain, tokens, masks = random.Random(0), start.copy(), [], []
    while not plain.is_complete and len(tokens) < 100:
        masks.append(plain.allowed()[0].tolist())
        tokens.append(rng.choice(allowed_tokens(masks[-1])))
        plain.accept(tokens[-1])

    drafting, copies, num_rows = start.copy(), [], 0
    monkeypatch.setattr(start.automaton.lexer, "start", Watched(start.automaton.lexer.start, copies))
    for index, token in enumerate(tokens):
        drafting.allowed([rng.choice(allowed_tokens(masks[index])), rng.choice(tokens)])
        rows = drafting.allowed(tokens[index : index + 3]).tolist()
        assert rows[: len(masks) - index] == masks[index : index + len(rows)]
        num_rows += len(rows)
        drafting.accept(token)
    assert len(copies) == num_copies
    assert num_rows > 3 * len(tokens) or num_copies == 2
