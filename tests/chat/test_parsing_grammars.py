"""Grammars for forced calls, enforced by llguidance and read back by the parser."""

import contextlib
import dataclasses
import functools
import json

import jsonschema
import pytest
import tokenizers

from sennit import LLM, SamplingParams, StructuredOutputsParams
from sennit.chat import Conversation, Turn
from sennit.chat.parsing import detect_format
from sennit.chat.parsing.tools import read_tools
from sennit.engine.grammars import Grammars
from sennit.text import ChatPrompt, Tokenizer
from tests.support.checkpoints import TRAINED_MODEL, copy_checkpoint
from tests.support.errors import refused
from tests.support.families import VOCAB_SIZE
from tests.support.replies import DIALECTS, THINKS, harmony_call, parse, tool
from tests.support.tokenizer import EOS

TOOLS = [
    tool(
        "get",
        {
            "unit": {"enum": ["c", "cm", None]},
            "n": {"type": "integer", "minimum": 1, "maximum": 99},
            "code": {"type": "string", "pattern": "^[0-9]{3}$"},
            "at": {"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}]},
            "note": {"type": "string"},
        },
        ["n", "code"],
        **{"$defs": {"point": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}}},
    ),
    {"type": "function", "function": {"name": "get-time"}},
]
CALLS = [
    ("get", {"unit": "cm", "n": 7, "code": "007", "at": [True, False], "note": 'a "b"\n</tool_call'}),
    ("get-time", {}),
]
OPEN_PROMPT, CLOSED_PROMPT = "<think>\n", "<think></think>"
FORMATS = {name: detect_format(dialect.template + THINKS) for name, dialect in DIALECTS.items()}
HARMONY = detect_format("<|channel|><|message|>")
MARKERS = sorted({marker for each in [*FORMATS.values(), HARMONY] for marker in each.special_markers})

every_dialect = pytest.mark.parametrize("dialect", DIALECTS)


class Model:
    """The tiny Llama, with the markers as special tokens, as ordinary added ones, or as plain text."""

    def __init__(self, folder, kind):
        self.folder = copy_checkpoint(folder)
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        if kind != "text":
            (backend.add_special_tokens if kind == "special" else backend.add_tokens)(MARKERS)
        backend.save(str(folder / "tokenizer.json"))
        self.llm, self.tokenizer = LLM(folder, threads=1), Tokenizer.load(folder)
        self._grammars = Grammars(VOCAB_SIZE, frozenset([EOS]))

    def allows(self, params, *pieces):
        """Whether the pieces, each encoded alone, are a whole reply."""
        constraint = self._grammars.compile(params, self.tokenizer).copy()
        for token in [*(t for piece in pieces for t in self.tokenizer.encode(piece, False)), EOS]:
            if not constraint.allowed()[0, token // 32] >> (token % 32) & 1:
                return False
            constraint.accept(token)
        return True


@pytest.fixture(scope="module", params=["special", "added", "text"])
def model(request, tmp_path_factory):
    model = Model(tmp_path_factory.mktemp("markers"), request.param)
    with contextlib.closing(model.llm):
        yield model


def forcing(reply_format, tools, name, parallel, prompt, tokenizer):
    chosen = [tool for tool in read_tools(tools).values() if name in (None, tool.name)]
    return reply_format.grammar(tokenizer, prompt, chosen, parallel=parallel and name is None)


def written(dialect, calls):
    """As a model is made to write them: a string that has a pattern is in JSON's quotes."""
    return (
        DIALECTS[dialect]
        .write(calls)
        .replace("\n007\n", '\n"007"\n')
        .replace(">007</", '>"007"</')
        .replace('<|"|>007<|"|>', '"007"')
    )


@every_dialect
def test_a_grammar_allows_the_models_own_format_and_nothing_else(model, dialect):
    def allows(text, forced=None, parallel=True, prompt=""):
        return model.allows(forcing(FORMATS[dialect], TOOLS, forced, parallel, prompt, model.tokenizer), text)

    write = functools.partial(written, dialect)
    assert allows(write(CALLS))
    assert allows(write([("get", {"n": 1, "code": "007"})]), parallel=False)
    assert allows(write(CALLS[1:]), forced="get-time")
    assert allows("<think>a < b</think>\n\n" + write(CALLS))
    assert allows("</think>" + write(CALLS), prompt=OPEN_PROMPT)
    assert not allows(write(CALLS), prompt=OPEN_PROMPT)
    assert not allows("<think></think>" + write(CALLS), prompt=CLOSED_PROMPT)
    assert not allows(write(CALLS), parallel=False)
    assert not allows(write(CALLS[:1]), forced="get-time")
    assert not allows(write(CALLS[1:] * 2), forced="get-time")
    assert not allows("")
    assert not allows("Sure. " + write(CALLS))
    for arguments in ({"n": 1}, {"n": 100, "code": "007"}, {"n": 1, "code": "007", "other": 1}):
        assert not allows(write([("get", arguments)]))


@every_dialect
def test_whatever_a_random_model_is_made_to_write_parses_as_valid_calls(model, dialect):
    tools = json.loads(json.dumps(TOOLS))
    schema = tools[0]["function"]["parameters"]
    del schema["properties"]["note"]  # free text has no end that a random model would find
    grammar = forcing(FORMATS[dialect], tools, "get", False, CLOSED_PROMPT, model.tokenizer)
    params = SamplingParams(
        n=4, max_tokens=240, seed=1, skip_special_tokens=False, structured_outputs=grammar
    )
    for output in model.llm.generate("Go", params)[0].outputs:
        reasoning, content, [(name, arguments)] = parse(
            FORMATS[dialect].parser(read_tools(tools), ""), [output.text]
        )
        assert (output.finish_reason, reasoning, content, name) == ("stop", "", "", "get")
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        ({"json": {"$ref": "#/$defs/a", "$defs": {"a": {"type": "array"}}}}, "[1, 2]", "{}"),
        ({"json_object": True}, '{"a": 1}', "1"),
        ({"regex": "[a-c]+/"}, "abc/", "abd/"),
        ({"choice": ["<b>", "no"]}, "<b>", "yes"),
        ({"grammar": 'start: rule_0 rule_0\nrule_0: "x"\n%ignore " " // a comment'}, "x x", "x"),
    ],
)
def test_a_constraint_applies_after_the_reasoning(model, constraint, good, bad):
    params = StructuredOutputsParams(**constraint)
    opened, undecided, closed = (
        FORMATS["tags"].after_reasoning(params, prompt, model.tokenizer)
        for prompt in (OPEN_PROMPT, "", CLOSED_PROMPT)
    )
    assert closed is params
    assert model.allows(opened, f"Any {bad}\n</think>\n\n{good}")
    assert model.allows(undecided, f"<think>Hm</think>{good}")
    assert model.allows(undecided, good)
    assert not model.allows(opened, good)
    assert not model.allows(opened, f"Hm</think>{bad}")
    assert not model.allows(opened, "Hm</thi", f"nk>{bad}</think>{good}")


def under_auto(model, signs, prompt=""):
    """The constraint of a request in which only the first tool is strict."""
    tools = [
        {"function": {**TOOLS[0]["function"], "strict": True}},
        tool("loose", {"n": {"type": "integer"}}),
    ]
    tokenizer = Tokenizer.load(model.folder, f"{{# {signs} #}}")
    intake = dataclasses.replace(model.llm.engine.intake, tokenizer=tokenizer)
    return Turn(intake, Conversation(messages=[], tools=tools), chat=ChatPrompt(prompt, [0], ())).constraint


@every_dialect
def test_under_auto_text_is_free_and_only_a_strict_tool_is_held_to_its_schema(model, dialect):
    allows = functools.partial(model.allows, under_auto(model, DIALECTS[dialect].template + THINKS))
    good, bad = ("get", {"n": 1, "code": "007"}), ("get", {"n": 100, "code": "007"})
    for text in ("", "a < b, [c] {d}", "[1]", '{"a": 1}', "<think>Hm</think>Yes"):
        assert allows(text)
    for thought in ("", "<think>Hm</think>\n\n"):
        assert allows(thought + written(dialect, [good, ("loose", {"n": "x"})]))
        assert not allows(thought + written(dialect, [bad]))
    assert not allows(written(dialect, [good, bad]))
    assert not allows(" " + written(dialect, [bad]))
    if not FORMATS[dialect].syntax.bare_openers:
        assert allows("Sure. " + written(dialect, [good]))
        assert not allows("Sure. " + written(dialect, [bad]))


def test_under_auto_a_strict_tool_cannot_be_called_without_the_tags_that_it_is_checked_in(model):
    allows, call = functools.partial(model.allows, under_auto(model, "")), '{"name": "get", "arguments": {}}'
    assert allows(written("tags", CALLS[:1])) and allows('```json\n{"name": "Ada"}\n```')
    assert not any(allows(form.format(call)) for form in ("{}", "[{}]", "```json\n{}\n```"))


def test_harmony_is_constrained_in_its_own_channels(model):
    start = "<|start|>assistant"
    thought, final = f"<|channel|>analysis<|message|>Hm<|end|>{start}", "<|channel|>final<|message|>"
    good, bad = (harmony_call("get", {"n": n, "code": "007"}) for n in (1, 100))
    forced = forcing(HARMONY, TOOLS, None, True, start, model.tokenizer)
    auto = under_auto(model, "<|channel|><|message|>", start)
    choice = HARMONY.after_reasoning(StructuredOutputsParams(choice=["yes"]), start, model.tokenizer)
    for lead in ("", thought):
        replies = [lead + text for text in (good, bad, f"{final}yes", f"{final}no")]
        assert [model.allows(forced, text) for text in replies] == [True, False, False, False]
        assert [model.allows(auto, text) for text in replies] == [True, False, True, True]
        assert [model.allows(choice, text) for text in replies] == [False, False, True, False]


def test_what_cannot_be_enforced_is_refused(model):
    def grammar(dialect, tools):
        return forcing(FORMATS[dialect], tools, None, True, "", model.tokenizer)

    with refused("expected at most 262144"):
        grammar("xml", [tool("f", {f"p{i}": {"$ref": "#"} for i in range(2000)})])
    for dialect in ("xml", "pythonic"):
        with refused("anyOf at their top"):
            grammar(dialect, [tool("f", {}, anyOf=[{"required": ["a"]}])])
        with refused("can't write"):
            grammar(dialect, [tool("f", {"a>b": {}})])
    with refused("isn't a JSON schema"):
        grammar("xml", [tool("f", {"a": {"enum": [float("nan")]}})])


@pytest.mark.slow
def test_a_trained_model_with_no_format_of_its_own_is_made_to_call(open_llm):
    llm = open_llm(TRAINED_MODEL)
    tokenizer = llm.engine.intake.tokenizer
    reply_format = detect_format(tokenizer.chat_template)
    tools = [tool("get_weather", {"city": {"type": "string"}}, ["city"])]
    grammar = forcing(reply_format, tools, None, False, "", tokenizer)
    params = SamplingParams(max_tokens=60, temperature=0, structured_outputs=grammar)
    [out] = llm.chat([{"role": "user", "content": "What is the weather in Paris?"}], params)
    assert not reply_format.is_native
    assert parse(reply_format.parser(read_tools(tools), ""), [out.outputs[0].text])[2] == [
        ("get_weather", {"city": "Paris"})
    ]


@pytest.mark.slow
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_trained_model_is_made_to_call_in_each_format(open_llm, dialect):
    """Its tokens, unlike the tiny model's, can span a grammar's parts."""
    llm = open_llm(TRAINED_MODEL)
    tools = [tool("get_weather", {"days": {"enum": [1, 2]}, "rain": {"type": "boolean"}}, ["days", "rain"])]
    grammar = forcing(FORMATS[dialect], tools, None, False, CLOSED_PROMPT, llm.engine.intake.tokenizer)
    params = SamplingParams(max_tokens=120, temperature=0, structured_outputs=grammar)
    [out] = llm.chat([{"role": "user", "content": "Will it rain?"}], params)
    [(_, arguments)] = parse(FORMATS[dialect].parser(read_tools(tools), ""), [out.outputs[0].text])[2]
    jsonschema.validate(arguments, tools[0]["function"]["parameters"])
